//! Safetensors files that the analyses write: named matrices, with a JSON description.

use std::collections::HashMap;

use bytes::Bytes;
use half::{f16, slice::HalfFloatSliceExt};
use safetensors::{
    Dtype, SafeTensors,
    tensor::{Metadata, TensorView},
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
    data: Bytes,
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::internal(format!("a stored file is damaged: {cause}"))
}

impl<D: DeserializeOwned> Bundle<D> {
    pub fn read(bytes: Bytes) -> Result<Self> {
        let (length, header) = SafeTensors::read_metadata(&bytes).map_err(damaged)?;
        let description = header
            .metadata()
            .as_ref()
            .and_then(|all| all.get(DESCRIPTION))
            .ok_or_else(|| damaged("it has no description"))?;
        Ok(Self {
            description: serde_json::from_str(description).map_err(damaged)?,
            data: bytes.slice(8 + length..),
            header,
        })
    }
}

impl<D> Bundle<D> {
    pub fn bytes(&self) -> usize {
        self.data.len()
    }

    pub fn has(&self, name: &str) -> bool {
        self.header.info(name).is_some()
    }

    fn tensor(&self, name: &str) -> Result<(Dtype, usize, &[u8])> {
        let info = self.header.info(name).ok_or_else(|| damaged(format!("it has no tensor {name}")))?;
        Ok((info.dtype, info.shape.last().copied().unwrap_or(1), &self.data[info.data_offsets.0..info.data_offsets.1]))
    }

    pub fn matrix(&self, name: &str) -> Result<Rows> {
        self.first_rows(name, usize::MAX)
    }

    /// Up to `count` rows.
    pub fn first_rows(&self, name: &str, count: usize) -> Result<Rows> {
        let (dtype, width, bytes) = self.tensor(name)?;
        let length = count.saturating_mul(width);
        let values = match dtype {
            Dtype::F32 => bytes.as_chunks().0.iter().take(length).map(|&bits| f32::from_le_bytes(bits)).collect(),
            Dtype::F16 => bytes
                .as_chunks()
                .0
                .iter()
                .take(length)
                .map(|&bits| f16::from_le_bytes(bits))
                .collect::<Vec<_>>()
                .to_f32_vec(),
            other => return Err(damaged(format!("{name} is {other}"))),
        };
        Ok(Rows::new(values, width))
    }

    pub fn doubles(&self, name: &str) -> Result<Vec<f64>> {
        Ok(self.tensor(name)?.2.as_chunks().0.iter().map(|&bits| f64::from_le_bytes(bits)).collect())
    }

    pub fn indices(&self, name: &str) -> Result<Vec<u32>> {
        Ok(self.tensor(name)?.2.as_chunks().0.iter().map(|&bits| u32::from_le_bytes(bits)).collect())
    }
}
