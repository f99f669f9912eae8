//! Finds the tensors in safetensors files, reading only their headers.

use std::{collections::BTreeMap, sync::Arc};

use safetensors::{Dtype, tensor::Metadata};

use super::{Precision, SourceFile, Weight, files::refuse_lfs_pointer};
use crate::domain::{Code, Result, ensure, fail};

/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;

struct Entry {
    file: Arc<SourceFile>,
    offset: u64,
    dtype: Dtype,
    shape: Vec<usize>,
}

/// Every tensor of a checkpoint, by its stored name.
pub struct TensorIndex(BTreeMap<String, Entry>);

impl TensorIndex {
    pub fn read<'a>(files: impl Iterator<Item = &'a Arc<SourceFile>>) -> Result<Self> {
        let mut all = BTreeMap::new();
        for file in files {
            let (data_start, header) = read_header(file)?;
            for (name, info) in header.tensors() {
                let offset = data_start + info.data_offsets.0 as u64;
                let entry = Entry { file: file.clone(), offset, dtype: info.dtype, shape: info.shape.clone() };
                if let Some(other) = all.insert(name.clone(), entry) {
                    fail!(BadCheckpoint, "tensor {name} is in both {} and {}", other.file.name, file.name);
                }
            }
        }
        Ok(Self(all))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// A vector is lent as a matrix of one column.
    pub fn get(&self, name: &str) -> Result<Option<Weight>> {
        let Some(entry) = self.0.get(name) else { return Ok(None) };
        let precision = match entry.dtype {
            Dtype::F32 => Precision::F32,
            Dtype::F16 => Precision::F16,
            Dtype::BF16 => Precision::Bf16,
            other => {
                fail!(UnsupportedFormat, "tensor {name} is stored as {other}; only f32, f16 and bf16 are supported")
            }
        };
        let shape = match *entry.shape {
            [length] => (length, 1),
            [rows, columns] => (rows, columns),
            _ => fail!(BadCheckpoint, "tensor {name} has shape {:?}, and should be a vector or a matrix", entry.shape),
        };
        ensure!(shape.0 > 0 && shape.1 > 0, BadCheckpoint, "tensor {name} is empty");
        Ok(Some(Weight::new(name, entry.file.clone(), entry.offset, precision, shape)))
    }
}

fn read_header(file: &SourceFile) -> Result<(u64, Metadata)> {
    let (name, size) = (&file.name, file.size());
    let start = file.read(0, size.min(32) as usize)?;
    refuse_lfs_pointer(name, &start)?;
    let Some(length) = start.first_chunk().copied().map(u64::from_le_bytes) else {
        fail!(BadCheckpoint, "{name} is truncated: it has only {size} bytes; fetch it again")
    };
    ensure!(
        length <= MAX_HEADER,
        BadCheckpoint,
        "{name} is not a safetensors file: it claims a header of {length} bytes"
    );
    ensure!(8 + length <= size, BadCheckpoint, "{name} is truncated inside its header; fetch it again");
    // Deserialising also checks that the tensors tile the data and that each fits its shape.
    let header: Metadata = serde_json::from_slice(&file.read(8, length as usize)?)
        .map_err(|error| Code::BadCheckpoint.because(format!("{name} has a damaged header: {error}")))?;
    let (present, needed) = (size - 8 - length, header.data_len() as u64);
    if present < needed {
        let tensors = header.tensors();
        let cut = tensors
            .iter()
            .filter(|(_, info)| info.data_offsets.1 as u64 > present)
            .min_by_key(|(_, info)| info.data_offsets);
        let cut = cut.map_or("", |(name, _)| name.as_str());
        fail!(
            BadCheckpoint,
            "{name} is truncated in tensor {cut}: {} bytes are missing; fetch it again",
            needed - present
        );
    }
    ensure!(present == needed, BadCheckpoint, "{name} has {} bytes after its last tensor", present - needed);
    Ok((8 + length, header))
}
