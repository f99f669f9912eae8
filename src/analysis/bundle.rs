//! Safetensors files that the analyses write: named matrices, with a JSON description.

use std::{collections::HashMap, fs::File, io::Read, iter::once, ops::Range, os::unix::fs::FileExt, path::PathBuf};

use bytes::Bytes;
use half::{f16, slice::HalfFloatSliceExt};
use itertools::Itertools;
use safetensors::{
    Dtype, SafeTensors,
    tensor::{Metadata, TensorInfo, TensorView},
};
use serde::{Serialize, de::DeserializeOwned};

use crate::domain::{Error, Result, Rows};

/// The key of the description in the file's metadata.
const DESCRIPTION: &str = "forebear";

#[derive(Default)]
pub struct BundleWriter {
    tensors: Vec<(String, Dtype, Vec<usize>, Vec<u8>)>,
}

impl BundleWriter {
    fn add<T: bytemuck::Pod>(&mut self, name: String, dtype: Dtype, shape: Vec<usize>, values: &[T]) {
        self.tensors.push((name, dtype, shape, bytemuck::cast_slice(values).to_vec()));
    }

    pub fn matrix(&mut self, name: String, rows: &Rows) {
        self.add(name, Dtype::F32, vec![rows.count(), rows.width()], rows.values());
    }

    pub fn is_empty(&self) -> bool {
        self.tensors.is_empty()
    }

    pub fn vector(&mut self, name: String, values: &[f32]) {
        self.add(name, Dtype::F32, vec![values.len()], values);
    }

    /// For values of about unit size.
    pub fn half_matrix(&mut self, name: String, rows: &Rows) {
        let mut halves = vec![f16::ZERO; rows.values().len()];
        halves.convert_from_f32_slice(rows.values());
        self.add(name, Dtype::F16, vec![rows.count(), rows.width()], &halves);
    }

    pub fn doubles(&mut self, name: String, shape: Vec<usize>, values: &[f64]) {
        self.add(name, Dtype::F64, shape, values);
    }

    pub fn indices(&mut self, name: String, indices: &[u32]) {
        self.add(name, Dtype::U32, vec![indices.len()], indices);
    }

    /// Takes over another file's tensors, with `prefix` before their names.
    pub fn include(&mut self, prefix: &str, other: Self) {
        self.tensors.extend(
            other
                .tensors
                .into_iter()
                .map(|(name, dtype, shape, bytes)| (format!("{prefix}{name}"), dtype, shape, bytes)),
        );
    }

    pub fn finish(self, description: &impl Serialize) -> Result<Vec<u8>> {
        let views = self
            .tensors
            .iter()
            .map(|(name, dtype, shape, bytes)| Ok((name, TensorView::new(*dtype, shape.clone(), bytes)?)));
        let metadata = HashMap::from([(DESCRIPTION.to_owned(), serde_json::to_string(description)?)]);
        views
            .collect::<Result<Vec<_>, _>>()
            .and_then(|views| safetensors::serialize(views, Some(metadata)))
            .map_err(Error::internal)
    }
}

pub struct Bundle<D> {
    pub description: D,
    header: Metadata,
    header_bytes: usize,
    data: Data,
}

enum Data {
    Memory(Bytes),
    /// Opened for each read, since a library may have more files than a process may hold open.
    File(PathBuf),
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::internal(format!("a stored file is damaged: {cause}"))
}

fn widen(name: &str, dtype: Dtype, width: usize, bytes: &[u8]) -> Result<Rows> {
    let values = match dtype {
        Dtype::F32 if width > 0 => bytes.as_chunks().0.iter().map(|&bits| f32::from_le_bytes(bits)).collect(),
        Dtype::F16 if width > 0 => {
            bytes.as_chunks().0.iter().map(|&bits| f16::from_le_bytes(bits)).collect::<Vec<_>>().to_f32_vec()
        }
        other => return Err(damaged(format!("{name} is {other}, with {width} columns"))),
    };
    Ok(Rows::new(values, width))
}

impl<D: DeserializeOwned> Bundle<D> {
    pub fn read(bytes: Bytes) -> Result<Self> {
        let (length, header) = SafeTensors::read_metadata(&bytes).map_err(damaged)?;
        Self::new(header, length, Data::Memory(bytes))
    }

    /// Reads only the header of a file that this program wrote. Tensors are read as they are asked for.
    pub fn open(path: PathBuf) -> Result<Self> {
        let (mut file, mut length) = (File::open(&path)?, [0; 8]);
        file.read_exact(&mut length).map_err(damaged)?;
        let mut header = Vec::new();
        file.take(u64::from_le_bytes(length)).read_to_end(&mut header)?;
        Self::new(serde_json::from_slice(&header).map_err(damaged)?, header.len(), Data::File(path))
    }

    fn new(header: Metadata, length: usize, data: Data) -> Result<Self> {
        let description = header
            .metadata()
            .as_ref()
            .and_then(|all| all.get(DESCRIPTION))
            .ok_or_else(|| damaged("it has no description"))?;
        Ok(Self {
            description: serde_json::from_str(description).map_err(damaged)?,
            header,
            header_bytes: 8 + length,
            data,
        })
    }
}

impl<D> Bundle<D> {
    /// About how much memory it takes. Parsed, a header takes some ten times its size.
    pub fn bytes(&self) -> usize {
        10 * self.header_bytes + if let Data::Memory(bytes) = &self.data { bytes.len() } else { 0 }
    }

    pub fn has(&self, name: &str) -> bool {
        self.header.info(name).is_some()
    }

    fn info(&self, name: &str) -> Result<&TensorInfo> {
        self.header.info(name).ok_or_else(|| damaged(format!("it has no tensor {name}")))
    }

    /// These runs of a tensor's bytes, one after another, each cut off at its end.
    fn runs(&self, info: &TensorInfo, runs: impl IntoIterator<Item = Range<usize>>) -> Result<Vec<u8>> {
        let (start, length) = (self.header_bytes + info.data_offsets.0, info.data_offsets.1 - info.data_offsets.0);
        let (runs, mut all) =
            (runs.into_iter().map(|run| start + run.start.min(length)..start + run.end.min(length)), Vec::new());
        match &self.data {
            Data::Memory(bytes) => runs.for_each(|run| all.extend(&bytes[run])),
            Data::File(path) => {
                let file = File::open(path)?;
                for run in runs {
                    let filled = all.len();
                    all.resize(filled + run.len(), 0);
                    file.read_exact_at(&mut all[filled..], run.start as u64).map_err(damaged)?;
                }
            }
        }
        Ok(all)
    }

    fn whole(&self, name: &str) -> Result<Vec<u8>> {
        self.runs(self.info(name)?, once(0..usize::MAX))
    }

    pub fn matrix(&self, name: &str) -> Result<Rows> {
        self.first_rows(name, usize::MAX)
    }

    /// Up to `count` rows.
    pub fn first_rows(&self, name: &str, count: usize) -> Result<Rows> {
        self.row_runs(name, once(0..count))
    }

    pub fn rows(&self, name: &str, rows: impl Iterator<Item = usize>) -> Result<Rows> {
        let runs = rows
            .map(|row| row..row + 1)
            .coalesce(|a, b| if a.end == b.start { Ok(a.start..b.end) } else { Err((a, b)) });
        self.row_runs(name, runs)
    }

    fn row_runs(&self, name: &str, runs: impl Iterator<Item = Range<usize>>) -> Result<Rows> {
        let info = self.info(name)?;
        let width = info.shape.last().copied().unwrap_or(1);
        let size = width.saturating_mul(info.dtype.bitsize() / 8);
        widen(
            name,
            info.dtype,
            width,
            &self.runs(info, runs.map(|run| run.start * size..run.end.saturating_mul(size)))?,
        )
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.header.info(name).map(|info| info.shape.as_slice())
    }

    /// Refuses NaN and infinity, and any tensor but one of indices that is not of floats.
    pub fn check_finite(&self) -> Result<()> {
        for name in self.header.offset_keys().into_iter().filter(|name| !name.ends_with(".index")) {
            let finite = self.matrix(&name)?.values().iter().all(|value| value.is_finite());
            finite.then_some(()).ok_or_else(|| damaged(format!("{name} is not finite")))?;
        }
        Ok(())
    }

    /// As a file of their own, the tensors that `rename` gives a name.
    pub fn part(&self, rename: impl Fn(&str) -> Option<&str>) -> Result<BundleWriter> {
        let chosen = self
            .header
            .tensors()
            .into_iter()
            .filter_map(|(name, info)| Some((rename(&name)?.to_owned(), self.whole(&name), info)));
        let tensors = chosen.map(|(name, bytes, info)| Ok((name, info.dtype, info.shape.clone(), bytes?)));
        Ok(BundleWriter { tensors: tensors.collect::<Result<_>>()? })
    }

    pub fn doubles(&self, name: &str) -> Result<Vec<f64>> {
        Ok(self.whole(name)?.as_chunks().0.iter().map(|&bits| f64::from_le_bytes(bits)).collect())
    }

    pub fn indices(&self, name: &str) -> Result<Vec<u32>> {
        Ok(self.whole(name)?.as_chunks().0.iter().map(|&bits| u32::from_le_bytes(bits)).collect())
    }
}
