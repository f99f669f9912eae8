//! One tensor of a checkpoint, read on demand.

use std::{ops::Range, sync::Arc};

use candle_core::{Device, Tensor};
use faer::{Accum, MatRef, Par, linalg::matmul::matmul};
use half::{bf16, f16, slice::HalfFloatSliceExt};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use utoipa::ToSchema;

use super::SourceFile;
use crate::domain::{Code, Digest, Error, Result, Rows};

/// How many values are widened at a time, so that memory does not grow with the matrix.
const BLOCK: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    F32,
    F16,
    Bf16,
}

impl Precision {
    fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        Code::Internal.because(format!("a tensor operation failed: {error}"))
    }
}

/// A matrix with a row an output and a column an input, however the file lays it out.
#[derive(Clone)]
pub struct Weight {
    name: Arc<str>,
    file: Arc<SourceFile>,
    offset: u64,
    precision: Precision,
    /// Values in a row of the file.
    stride: usize,
    /// The part of the stored matrix that is lent.
    stored_rows: Range<usize>,
    stored_columns: Range<usize>,
    transposed: bool,
}

impl Weight {
    pub(super) fn new(
        name: &str,
        file: Arc<SourceFile>,
        offset: u64,
        precision: Precision,
        shape: (usize, usize),
    ) -> Self {
        let (stored_rows, stored_columns) = (0..shape.0, 0..shape.1);
        Self {
            name: name.into(),
            file,
            offset,
            precision,
            stride: shape.1,
            stored_rows,
            stored_columns,
            transposed: false,
        }
    }

    pub fn transpose(&self) -> Self {
        Self { transposed: !self.transposed, ..self.clone() }
    }

    pub fn narrow(&self, rows: Range<usize>) -> Self {
        let mut part = self.clone();
        let stored = if self.transposed { &mut part.stored_columns } else { &mut part.stored_rows };
        assert!(rows.end <= stored.len());
        *stored = stored.start + rows.start..stored.start + rows.end;
        part
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn precision(&self) -> Precision {
        self.precision
    }

    pub fn rows(&self) -> usize {
        if self.transposed { self.stored_columns.len() } else { self.stored_rows.len() }
    }

    pub fn columns(&self) -> usize {
        if self.transposed { self.stored_rows.len() } else { self.stored_columns.len() }
    }

    pub fn bytes(&self) -> u64 {
        (self.rows() * self.columns() * self.precision.bytes()) as u64
    }

    /// The runs of the file, as offset and length, that hold these stored rows.
    fn runs(&self, rows: Range<usize>) -> impl Iterator<Item = (u64, usize)> {
        let size = self.precision.bytes();
        let whole = self.stored_columns.len() == self.stride;
        let rows_a_run = if whole { rows.len().max(1) } else { 1 };
        rows.step_by(rows_a_run).map(move |row| {
            let first = row * self.stride + self.stored_columns.start;
            (self.offset + (first * size) as u64, rows_a_run * self.stored_columns.len() * size)
        })
    }

    fn read_stored<T: bytemuck::Pod>(&self, rows: Range<usize>) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); rows.len() * self.stored_columns.len()];
        let mut at = 0;
        for (offset, length) in self.runs(rows) {
            self.file.read_at(&mut bytemuck::cast_slice_mut(&mut values)[at..at + length], offset)?;
            at += length;
        }
        Ok(values)
    }

    fn read_widened(&self, rows: Range<usize>) -> Result<Rows> {
        let values = match self.precision {
            Precision::F32 => self.read_stored(rows)?,
            Precision::F16 => self.read_stored::<f16>(rows)?.to_f32_vec(),
            Precision::Bf16 => {
                self.read_stored::<u16>(rows)?.iter().map(|&bits| f32::from_bits(u32::from(bits) << 16)).collect()
            }
        };
        Ok(Rows::new(values, self.stored_columns.len()))
    }

    /// Shows the matrix to `visit` in widened blocks, each with its first row and column.
    pub fn for_each_block(&self, mut visit: impl FnMut(usize, usize, MatRef<'_, f32>) -> Result<()>) -> Result<()> {
        let height = (BLOCK / self.stored_columns.len()).max(256);
        for start in self.stored_rows.clone().step_by(height) {
            let block = self.read_widened(start..self.stored_rows.end.min(start + height))?;
            let at = start - self.stored_rows.start;
            if self.transposed { visit(0, at, block.view().transpose())? } else { visit(at, 0, block.view())? }
        }
        Ok(())
    }

    /// `self · vectorsᵀ`: each row's dot product with each vector.
    pub fn dots(&self, vectors: &Rows) -> Result<Rows> {
        let mut product = Rows::zeros(self.rows(), vectors.count());
        self.for_each_block(|row, column, block| {
            let right = vectors.view().subcols(column, block.ncols()).transpose();
            let accumulate = if column == 0 { Accum::Replace } else { Accum::Add };
            matmul(product.view_mut().subrows_mut(row, block.nrows()), accumulate, block, right, 1.0, Par::Seq);
            Ok(())
        })?;
        Ok(product)
    }

    /// These rows, in this order.
    pub fn select(&self, rows: &[usize]) -> Result<Rows> {
        if !self.transposed {
            let mut chosen = Vec::with_capacity(rows.len() * self.columns());
            for run in rows.chunk_by(|row, next| row + 1 == *next) {
                assert!(run[0] + run.len() <= self.rows());
                let first = self.stored_rows.start + run[0];
                chosen.extend(self.read_widened(first..first + run.len())?.into_values());
            }
            return Ok(Rows::new(chosen, self.columns()));
        }
        let mut chosen = Rows::zeros(rows.len(), self.columns());
        self.for_each_block(|_, column, block| {
            for (target, &row) in chosen.iter_mut().zip(rows) {
                target[column..].iter_mut().zip(block.row(row).iter()).for_each(|(to, from)| *to = *from);
            }
            Ok(())
        })?;
        Ok(chosen)
    }

    /// A gain or a bias.
    pub fn vector(&self) -> Result<Vec<f32>> {
        Ok(self.read_widened(self.stored_rows.clone())?.into_values())
    }

    /// The whole matrix, contiguous and in its stored type.
    pub fn tensor(&self) -> Result<Tensor> {
        match self.precision {
            Precision::F32 => self.tensor_of::<f32>(),
            Precision::F16 => self.tensor_of::<f16>(),
            Precision::Bf16 => self.tensor_of::<bf16>(),
        }
    }

    fn tensor_of<T: candle_core::WithDType + bytemuck::Pod>(&self) -> Result<Tensor> {
        let shape = (self.stored_rows.len(), self.stored_columns.len());
        let stored = Tensor::from_vec(self.read_stored::<T>(self.stored_rows.clone())?, shape, &Device::Cpu)?;
        Ok(if self.transposed { stored.t()?.contiguous()? } else { stored })
    }

    fn scan(&self, mut visit: impl FnMut(&[u8])) -> Result<()> {
        self.runs(self.stored_rows.clone()).try_for_each(|(offset, length)| {
            self.file.scan(offset, length as u64, |piece| {
                visit(piece);
                Ok(())
            })
        })
    }

    pub(super) fn hash(&self) -> Result<Digest> {
        let mut hasher = Sha256::new();
        self.scan(|piece| hasher.update(piece))?;
        Ok(hasher.into())
    }

    /// NaN and infinity are the values whose exponent bits are all set.
    pub(super) fn is_finite(&self) -> Result<bool> {
        let any_half = |piece: &[u8], exponent: u16| {
            piece.as_chunks().0.iter().fold(false, |any, &bits| any | (u16::from_le_bytes(bits) & exponent == exponent))
        };
        let mut found = false;
        self.scan(|piece| {
            found |= match self.precision {
                Precision::F32 => {
                    piece.as_chunks().0.iter().fold(false, |any, &bits| any | !f32::from_le_bytes(bits).is_finite())
                }
                Precision::F16 => any_half(piece, 0x7c00),
                Precision::Bf16 => any_half(piece, 0x7f80),
            }
        })?;
        Ok(!found)
    }
}
