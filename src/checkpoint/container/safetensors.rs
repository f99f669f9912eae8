//! The header of a safetensors file.

use std::sync::Arc;

use itertools::Itertools;
use safetensors::{Dtype, tensor::Metadata};

use super::{Element, Stored};
use crate::{
    checkpoint::SourceFile,
    domain::{Code, Result, ensure, fail},
};

/// Real headers reach 2 MB, and parsing takes many times a header's size in memory.
const MAX_HEADER: u64 = 32 << 20;

pub fn read(file: &Arc<SourceFile>) -> Result<Vec<Stored>> {
    let (name, size) = (&file.name, file.size());
    let Some(length) = file.read(0, size.min(8) as usize)?.first_chunk().copied().map(u64::from_le_bytes) else {
        fail!(BadCheckpoint, "{name} is truncated: it has only {size} bytes; fetch it again")
    };
    ensure!(
        length <= MAX_HEADER,
        BadCheckpoint,
        "{name} is not a safetensors file: it claims a header of {length} bytes, and the limit is {} MiB",
        MAX_HEADER >> 20
    );
    let start = 8 + length;
    ensure!(start <= size, BadCheckpoint, "{name} is truncated inside its header; fetch it again");
    // Deserialising also checks that the tensors tile the data and that each fits its shape.
    let header: Metadata = serde_json::from_slice(&file.read(8, length as usize)?)
        .map_err(|error| Code::BadCheckpoint.because(format!("{name} has a damaged header: {error}")))?;
    let spare = (size - start).saturating_sub(header.data_len() as u64);
    ensure!(spare == 0, BadCheckpoint, "{name} has {spare} bytes after its last tensor");
    let tensors = header.tensors().into_iter().sorted_by_key(|(_, info)| info.data_offsets).map(|(name, info)| {
        let room = start.saturating_add(info.data_offsets.0 as u64)..size;
        Stored::new(&name, file, room, element(info.dtype), info.shape.clone(), None)
    });
    tensors.collect()
}

fn element(dtype: Dtype) -> Element {
    match dtype {
        Dtype::F64 => Element::F64,
        Dtype::F32 => Element::F32,
        Dtype::F16 => Element::F16,
        Dtype::BF16 => Element::Bf16,
        Dtype::F8_E4M3 => Element::F8E4M3,
        Dtype::F8_E5M2 => Element::F8E5M2,
        Dtype::I8 => Element::I8,
        Dtype::U8 => Element::U8,
        Dtype::I32 | Dtype::U32 => Element::Word,
        Dtype::I64 => Element::I64,
        other => Element::Other(other.to_string()),
    }
}
