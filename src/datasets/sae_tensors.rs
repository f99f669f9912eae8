//! Reads an autoencoder's tensors from safetensors, `.npz` or `.npy` files.

use std::{collections::HashMap, fs::File, io::Read, path::Path};

use half::{bf16, f16};
use regex::Regex;
use safetensors::{Dtype, SafeTensors};

use crate::domain::{Code, Error, Result, Rows, ensure, fail};

/// An autoencoder is held in memory.
pub const MAX_SAE_BYTES: u64 = 8 << 30;

/// By name. A vector is one row.
#[derive(Default)]
pub struct Tensors(HashMap<String, Rows>);

fn damaged(error: impl std::fmt::Display) -> Error {
    Code::BadDataset.because(format!("it is damaged: {error}"))
}

impl Tensors {
    pub fn read(&mut self, name: &str, path: &Path) -> Result<()> {
        let mut file = File::open(path)?;
        ensure!(
            file.metadata()?.len() <= MAX_SAE_BYTES,
            TooLarge,
            "it is over the limit of {} GiB",
            MAX_SAE_BYTES >> 30
        );
        if let Some(stem) = name.strip_suffix(".npy") {
            return self.add_npy(stem, file);
        }
        if name.ends_with(".npz") {
            let allowed = (100 * file.metadata()?.len() + (1 << 20)).min(MAX_SAE_BYTES);
            let mut archive = zip::ZipArchive::new(file).map_err(damaged)?;
            ensure!(
                archive.decompressed_size().is_some_and(|size| size <= allowed.into()),
                TooLarge,
                "it expands past the limit"
            );
            for index in 0..archive.len() {
                let entry = archive.by_index(index).map_err(damaged)?;
                let (stem, size) =
                    (String::from_utf8_lossy(entry.name_raw()).trim_end_matches(".npy").to_owned(), entry.size());
                self.add_npy(&stem, entry.take(size))?;
            }
            return Ok(());
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        SafeTensors::deserialize(&bytes)
            .map_err(damaged)?
            .iter()
            .try_for_each(|(name, view)| self.add(name, view.dtype(), view.shape(), view.data(), false))
    }

    /// Only plain arrays of floats are read. An array of objects would be a pickle.
    fn add_npy(&mut self, name: &str, mut file: impl Read) -> Result<()> {
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).map_err(damaged)?;
        let (length, rest) = match bytes.strip_prefix(b"\x93NUMPY") {
            Some([1, _, a, b, rest @ ..]) => (usize::from(u16::from_le_bytes([*a, *b])), rest),
            Some([2 | 3, _, a, b, c, d, rest @ ..]) => (u32::from_le_bytes([*a, *b, *c, *d]) as usize, rest),
            _ => fail!(BadDataset, "{name} is not a NumPy array"),
        };
        let (header, data) = rest.split_at_checked(length).ok_or_else(|| damaged("it is truncated"))?;
        let header = String::from_utf8_lossy(header);
        let pattern = Regex::new(r"'descr': '<f([248])', 'fortran_order': (\w+), 'shape': \(([\d, ]*)\)")
            .map_err(Error::internal)?;
        let Some((_, [size, by_column, shape])) = pattern.captures(&header).map(|found| found.extract()) else {
            fail!(BadDataset, "{name} is not an array of little-endian floats")
        };
        let shape = shape
            .split(',')
            .map(str::trim)
            .filter(|size| !size.is_empty())
            .map(str::parse)
            .collect::<Result<Vec<usize>, _>>()
            .map_err(damaged)?;
        let dtype = [("2", Dtype::F16), ("4", Dtype::F32)]
            .into_iter()
            .find(|(bytes, _)| *bytes == size)
            .map_or(Dtype::F64, |(_, dtype)| dtype);
        self.add(name, dtype, &shape, data, by_column == "True")
    }

    fn add(&mut self, name: &str, dtype: Dtype, shape: &[usize], data: &[u8], by_column: bool) -> Result<()> {
        let values: Vec<f32> = match dtype {
            Dtype::F16 => data.as_chunks().0.iter().map(|&bits| f16::from_le_bytes(bits).into()).collect(),
            Dtype::BF16 => data.as_chunks().0.iter().map(|&bits| bf16::from_le_bytes(bits).into()).collect(),
            Dtype::F32 => data.as_chunks().0.iter().map(|&bits| f32::from_le_bytes(bits)).collect(),
            Dtype::F64 => data.as_chunks().0.iter().map(|&bits| f64::from_le_bytes(bits) as f32).collect(),
            // Counters that training left; one that is needed shows as missing.
            _ => return Ok(()),
        };
        let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
        ensure!(
            count == Some(values.len()) && !values.is_empty() && shape.len() <= 2,
            BadDataset,
            "{name} is truncated, empty, or not a vector or a matrix"
        );
        ensure!(values.iter().all(|value| value.is_finite()), BadDataset, "{name} holds NaN or infinite values");
        let rows = match *shape {
            [height, _] if by_column => Rows::new(values, height).transposed(),
            _ => Rows::new(values, shape.last().copied().unwrap_or(1)),
        };
        self.0.insert(name.into(), rows);
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn take(&mut self, name: &str) -> Result<Rows> {
        self.0.remove(name).ok_or_else(|| Code::BadDataset.because(format!("the autoencoder has no tensor {name}")))
    }

    pub fn vector(&mut self, name: &str, length: usize) -> Result<Vec<f32>> {
        let values = self.take(name)?.into_values();
        ensure!(
            values.len() == length,
            BadDataset,
            "{name} has {} values where the other tensors call for {length}",
            values.len()
        );
        Ok(values)
    }
}
