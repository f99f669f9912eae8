//! One matrix of a checkpoint, read and decoded on demand.

mod checksum;

use std::{ops::Range, sync::Arc};

use candle_core::{DType, Device, Tensor};
use faer::{Accum, MatMut, MatRef, Par, linalg::matmul::matmul};
use half::{bf16, f16};

use super::{
    Precision,
    container::{Element, Stored},
};
use crate::domain::{Code, Error, Result, Rows, ensure};

/// How many values are widened at a time, so that memory does not grow with the matrix.
const BLOCK: usize = 1 << 20;

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        let cause = error.to_string();
        if ["CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED"].iter().any(|name| cause.contains(name)) {
            return Code::OutOfMemory.because("the GPU's memory is full; free some of it, or use --device cpu");
        }
        Code::Internal.because(format!("a tensor operation failed: {cause}"))
    }
}

#[derive(Clone)]
enum Source {
    Stored(Stored),
    /// Gives whole rows.
    Computed(Arc<dyn Fn(Range<usize>) -> Result<Rows> + Send + Sync>),
}

/// A matrix with a row an output and a column an input, however the file lays it out or packs it.
#[derive(Clone)]
pub struct Weight {
    name: Arc<str>,
    source: Source,
    precision: Precision,
    /// The narrowest type that holds the values exactly.
    dtype: DType,
    /// The part of the source that is lent.
    source_rows: Range<usize>,
    source_columns: Range<usize>,
    transposed: bool,
}

impl Weight {
    /// A vector is lent as a matrix of one column.
    pub(super) fn stored(stored: &Stored) -> Result<Self> {
        if let Some(flipped) = stored.by_columns() {
            return Ok(Self::stored(&flipped)?.transpose());
        }
        stored.check_readable()?;
        let (name, shape) = (stored.name.clone(), &stored.shape);
        ensure!(
            shape.len() <= 2,
            BadCheckpoint,
            "tensor {name} has shape {shape:?}, and should be a vector or a matrix"
        );
        let dtype = match stored.element {
            Element::F16 => DType::F16,
            Element::Bf16 => DType::BF16,
            _ => DType::F32,
        };
        Ok(Self {
            name,
            precision: Precision::of(stored)?,
            dtype,
            source_rows: 0..stored.rows(),
            source_columns: 0..stored.columns(),
            transposed: shape.len() < 2,
            source: Source::Stored(stored.clone()),
        })
    }

    pub(super) fn computed(
        name: &Arc<str>,
        precision: Precision,
        (rows, columns): (usize, usize),
        read: impl Fn(Range<usize>) -> Result<Rows> + Send + Sync + 'static,
    ) -> Self {
        let (name, source) = (name.clone(), Source::Computed(Arc::new(read)));
        Self {
            name,
            source,
            precision,
            dtype: DType::F32,
            source_rows: 0..rows,
            source_columns: 0..columns,
            transposed: false,
        }
    }

    /// The matrix with each block changed as it is read. `change` also gets the block's first row and column.
    pub(super) fn map(
        &self,
        change: impl Fn(usize, usize, MatMut<'_, f32>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let (inner, shape) = (self.clone(), (self.source_rows.len(), self.source_columns.len()));
        let read = move |rows: Range<usize>| {
            let mut block = inner.read(rows.clone())?;
            match inner.transposed {
                true => change(0, rows.start, block.view_mut().transpose_mut())?,
                false => change(rows.start, 0, block.view_mut())?,
            }
            Ok(block)
        };
        Self { transposed: self.transposed, ..Self::computed(&self.name, self.precision, shape, read) }
    }

    pub(super) fn plus_one(&self) -> Self {
        self.map(|_, _, block| {
            block.col_iter_mut().for_each(|column| column.iter_mut().for_each(|value| *value += 1.0));
            Ok(())
        })
    }

    /// The matrix of these rows, in this order.
    pub(super) fn pick(&self, order: Vec<usize>) -> Self {
        let (inner, shape) = (self.clone(), (order.len(), self.columns()));
        let picked = if self.transposed {
            let read = move |rows| {
                let whole = inner.read(rows)?;
                Ok(Rows::new(whole.iter().flat_map(|row| order.iter().map(|&at| row[at])).collect(), order.len()))
            };
            Self::computed(&self.name, self.precision, (shape.1, shape.0), read).transpose()
        } else {
            Self::computed(&self.name, self.precision, shape, move |rows| inner.select(&order[rows]))
        };
        Self { dtype: self.dtype, ..picked }
    }

    pub fn transpose(&self) -> Self {
        Self { transposed: !self.transposed, ..self.clone() }
    }

    /// Whether its rows are the file's columns.
    pub fn is_transposed(&self) -> bool {
        self.transposed
    }

    pub fn narrow(&self, rows: Range<usize>) -> Self {
        let mut part = self.clone();
        let lent = if self.transposed { &mut part.source_columns } else { &mut part.source_rows };
        assert!(rows.end <= lent.len());
        *lent = lent.start + rows.start..lent.start + rows.end;
        part
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn precision(&self) -> Precision {
        self.precision
    }

    pub fn rows(&self) -> usize {
        if self.transposed { self.source_columns.len() } else { self.source_rows.len() }
    }

    pub fn columns(&self) -> usize {
        if self.transposed { self.source_rows.len() } else { self.source_columns.len() }
    }

    /// Its size in memory, once loaded.
    pub fn bytes(&self) -> u64 {
        (self.rows() * self.columns() * self.dtype.size_in_bytes()) as u64
    }

    /// Rows of the lent part, as the source has them.
    fn read(&self, rows: Range<usize>) -> Result<Rows> {
        assert!(rows.end <= self.source_rows.len());
        let rows = self.source_rows.start + rows.start..self.source_rows.start + rows.end;
        let whole = match &self.source {
            Source::Stored(stored) => stored.values(rows)?,
            Source::Computed(read) => read(rows)?,
        };
        if whole.width() == self.source_columns.len() {
            return Ok(whole);
        }
        Ok(Rows::stack(whole.iter().map(|row| &row[self.source_columns.clone()]), self.source_columns.len()))
    }

    fn blocks(&self) -> impl Iterator<Item = (usize, Result<Rows>)> {
        let (count, width) = (self.source_rows.len(), self.source_columns.len());
        // Products are slow on thin blocks, so wide rows may take more memory.
        let height = (BLOCK / width).max(256.min(16 * BLOCK / width)).max(1);
        (0..count).step_by(height).map(move |first| (first, self.read(first..count.min(first + height))))
    }

    /// Shows the matrix to `visit` in widened blocks, each with its first row and column.
    pub fn for_each_block(&self, mut visit: impl FnMut(usize, usize, MatRef<'_, f32>) -> Result<()>) -> Result<()> {
        self.blocks().try_for_each(|(first, block)| {
            if self.transposed { visit(0, first, block?.view().transpose()) } else { visit(first, 0, block?.view()) }
        })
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
                chosen.extend(self.read(run[0]..run[0] + run.len())?.into_values());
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
        Ok(self.read(0..self.source_rows.len())?.into_values())
    }

    /// Matrices of one width, one under another and widened.
    pub fn widened(parts: &[&Self]) -> Result<Rows> {
        let (mut all, mut top) = (Rows::zeros(parts.iter().map(|part| part.rows()).sum(), parts[0].columns()), 0);
        for part in parts {
            part.for_each_block(|row, column, block| {
                all.view_mut().submatrix_mut(top + row, column, block.nrows(), block.ncols()).copy_from(block);
                Ok(())
            })?;
            top += part.rows();
        }
        Ok(all)
    }

    /// The file's own bytes, where they are whole rows of floats.
    fn plain(&self) -> Option<&Stored> {
        let Source::Stored(stored) = &self.source else { return None };
        let is_float = matches!(stored.element, Element::F32 | Element::F16 | Element::Bf16);
        (is_float && stored.columns() == self.source_columns.len()).then_some(stored)
    }

    /// Matrices of one width, one under another, in the narrowest type that holds them exactly.
    pub fn tensor(parts: &[&Self]) -> Result<Tensor> {
        fn copy<T: candle_core::WithDType + bytemuck::Pod>(
            parts: &[(&Stored, Range<usize>)],
            shape: (usize, usize),
        ) -> Result<Tensor> {
            let mut values = vec![T::zeroed(); shape.0 * shape.1];
            let mut rest = values.as_mut_slice();
            for (stored, rows) in parts {
                let own = rest.split_off_mut(..rows.len() * shape.1).unwrap_or_default();
                stored.read_into(rows.start, bytemuck::cast_slice_mut(own))?;
            }
            Ok(Tensor::from_vec(values, shape, &Device::Cpu)?)
        }
        let shape = (parts.iter().map(|part| part.rows()).sum(), parts[0].columns());
        let dtype = if parts.iter().all(|part| part.dtype == parts[0].dtype) { parts[0].dtype } else { DType::F32 };
        let plain = parts.iter().map(|part| {
            Some((part.plain().filter(|_| !part.transposed && part.dtype == dtype)?, part.source_rows.clone()))
        });
        match (plain.collect::<Option<Vec<_>>>(), dtype) {
            (Some(plain), DType::F16) => copy::<f16>(&plain, shape),
            (Some(plain), DType::BF16) => copy::<bf16>(&plain, shape),
            (Some(plain), _) => copy::<f32>(&plain, shape),
            (None, _) => {
                Ok(Tensor::from_vec(Self::widened(parts)?.into_values(), shape, &Device::Cpu)?.to_dtype(dtype)?)
            }
        }
    }
}
