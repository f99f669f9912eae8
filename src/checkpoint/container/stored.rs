//! One tensor as it lies in a file, whichever container holds it.

use std::{ops::Range, sync::Arc};

use bytemuck::Pod;
use float8::{F8E4M3, F8E5M2};
use half::{f16, slice::HalfFloatSliceExt};

use super::blocks::Blocks;
use crate::{
    checkpoint::SourceFile,
    domain::{Result, Rows, ensure, fail},
};

/// The widest real row is an embedding's transpose, of 262,144 tokens.
const MAX_COLUMNS: usize = 1 << 22;

#[derive(Clone, Debug, PartialEq)]
pub enum Element {
    F64,
    F32,
    F16,
    Bf16,
    F8E4M3,
    F8E5M2,
    I8,
    U8,
    /// Signed or not: they hold indices or packed bits.
    Word,
    I64,
    Blocks(Blocks),
    /// Refused only if the model needs the tensor.
    Other(String),
}

impl Element {
    /// The values in a unit of storage, and its bytes.
    pub fn unit(&self) -> (usize, usize) {
        match self {
            Self::F64 | Self::I64 => (1, 8),
            Self::F32 | Self::Word => (1, 4),
            Self::F16 | Self::Bf16 => (1, 2),
            Self::F8E4M3 | Self::F8E5M2 | Self::I8 | Self::U8 => (1, 1),
            Self::Blocks(blocks) => blocks.unit(),
            Self::Other(_) => (1, 0),
        }
    }
}

/// All dimensions but the last count as rows.
#[derive(Clone)]
pub struct Stored {
    pub name: Arc<str>,
    pub element: Element,
    pub shape: Vec<usize>,
    pub(super) file: Arc<SourceFile>,
    offset: u64,
    /// In values, where they do not simply follow one another.
    strides: Option<Vec<usize>>,
}

impl Stored {
    /// Checks that the tensor lies within the bytes `room` of its file, from their start.
    pub(super) fn new(
        name: &str,
        file: &Arc<SourceFile>,
        room: Range<u64>,
        element: Element,
        shape: Vec<usize>,
        strides: Option<Vec<usize>>,
    ) -> Result<Self> {
        let ((values, bytes), within) = (element.unit(), &file.name);
        let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)));
        let reach = strides.as_ref().map_or(count, |strides| {
            let mut steps = shape.iter().zip(strides);
            steps.try_fold(1usize, |reach, (size, stride)| {
                reach.checked_add(size.saturating_sub(1).checked_mul(*stride)?)
            })
        });
        let (Some(count), Some(reach)) = (count, reach) else {
            fail!(BadCheckpoint, "tensor {name} in {within} has the impossible shape {shape:?}")
        };
        ensure!(count <= reach, BadCheckpoint, "tensor {name} in {within} claims more values than it stores");
        ensure!(
            shape.last().unwrap_or(&1).is_multiple_of(values),
            BadCheckpoint,
            "the rows of tensor {name} in {within} are not whole blocks of {values}"
        );
        let needed = if shape.contains(&0) { 0 } else { ((reach / values) as u64).saturating_mul(bytes as u64) };
        let missing = room.start.saturating_add(needed).saturating_sub(room.end);
        ensure!(
            missing == 0,
            BadCheckpoint,
            "{within} is truncated in tensor {name}: at least {missing} bytes are missing; fetch it again"
        );
        Ok(Self { name: name.into(), element, shape, file: file.clone(), offset: room.start, strides }.simplified())
    }

    fn simplified(mut self) -> Self {
        let packed = |axis: usize| self.shape[axis + 1..].iter().product::<usize>();
        let in_order = |strides: &mut Vec<usize>| {
            (0..strides.len()).all(|axis| self.shape[axis] == 1 || strides[axis] == packed(axis))
        };
        self.strides.take_if(in_order);
        self
    }

    pub fn columns(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    pub fn rows(&self) -> usize {
        self.shape.iter().rev().skip(1).product()
    }

    pub fn count(&self) -> usize {
        self.rows() * self.columns()
    }

    fn size_of(&self, count: usize) -> usize {
        let (values, bytes) = self.element.unit();
        count / values * bytes
    }

    pub fn bytes(&self) -> u64 {
        self.size_of(self.count()) as u64
    }

    /// Refuses what cannot be read as rows of numbers.
    pub fn check_readable(&self) -> Result<()> {
        if let Element::Other(kind) = &self.element {
            fail!(UnsupportedFormat, "tensor {} is stored as {kind}, which is not supported", self.name);
        }
        ensure!(self.count() > 0, BadCheckpoint, "tensor {} is empty", self.name);
        ensure!(self.columns() <= MAX_COLUMNS, TooLarge, "tensor {} has rows of over {MAX_COLUMNS} values", self.name);
        Ok(())
    }

    /// One of a stack of matrices.
    pub fn slice(&self, index: usize) -> Result<Self> {
        let [count, rows, columns] = self.shape[..] else {
            fail!(BadCheckpoint, "tensor {} has shape {:?}, and should be a stack of matrices", self.name, self.shape)
        };
        ensure!(index < count, BadCheckpoint, "tensor {} holds only {count} experts", self.name);
        let stride = self.strides.as_ref().map_or(rows * columns, |strides| strides[0]);
        let (offset, strides) =
            (self.offset + self.size_of(index * stride) as u64, self.strides.as_ref().map(|all| all[1..].to_vec()));
        Ok(Self { shape: vec![rows, columns], offset, strides, ..self.clone() }.simplified())
    }

    /// The transpose of a matrix that lies column by column, which is the fast way to read it.
    pub fn by_columns(&self) -> Option<Self> {
        let (&[rows, columns], Some(&[1, stride])) = (&self.shape[..], self.strides.as_deref()) else { return None };
        Some(Self { shape: vec![columns, rows], strides: Some(vec![stride, 1]), ..self.clone() }.simplified())
    }

    /// Fills `buffer` with the bytes of the rows from `first` on.
    pub fn read_into(&self, first: usize, buffer: &mut [u8]) -> Result<()> {
        let Some((&step, outer)) = self.strides.as_deref().and_then(<[usize]>::split_last) else {
            return self.file.read_at(buffer, self.offset + self.size_of(first * self.columns()) as u64);
        };
        let size = self.size_of(1);
        for (mut row, target) in (first..).zip(buffer.chunks_mut(self.columns() * size)) {
            let mut start = self.offset;
            for (length, stride) in self.shape.iter().zip(outer).rev() {
                start += (row % length * stride * size) as u64;
                row /= length;
            }
            // Values far apart are read one by one, so that the gaps cost nothing.
            let together = if step <= 64 { self.columns() } else { 1 };
            for (index, target) in target.chunks_mut(together * size).enumerate() {
                let span = self.file.read(start + (index * step * size) as u64, ((together - 1) * step + 1) * size)?;
                for (column, value) in target.chunks_mut(size).enumerate() {
                    value.copy_from_slice(&span[column * step * size..][..size]);
                }
            }
        }
        Ok(())
    }

    /// These rows' bytes, as values of a type whose size divides a row's.
    pub fn read<T: Pod>(&self, rows: Range<usize>) -> Result<Vec<T>> {
        self.check_readable()?;
        assert!(rows.end <= self.rows());
        let mut values = vec![T::zeroed(); self.size_of(rows.len() * self.columns()) / size_of::<T>()];
        self.read_into(rows.start, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    /// These rows as numbers.
    pub fn values(&self, rows: Range<usize>) -> Result<Rows> {
        fn widen<T: Pod>(stored: &Stored, rows: Range<usize>, each: impl Fn(T) -> f32) -> Result<Vec<f32>> {
            Ok(stored.read(rows)?.into_iter().map(each).collect())
        }
        let by_table = |rows, decode: fn(u8) -> f32| {
            let table: [f32; 256] = std::array::from_fn(|bits| decode(bits as u8));
            widen(self, rows, |bits: u8| table[usize::from(bits)])
        };
        let values = match &self.element {
            Element::F64 => widen(self, rows, |x: f64| x as f32)?,
            Element::F32 | Element::Other(_) => self.read(rows)?,
            Element::F16 => self.read::<f16>(rows)?.to_f32_vec(),
            Element::Bf16 => widen(self, rows, |bits: u16| f32::from_bits(u32::from(bits) << 16))?,
            Element::F8E4M3 => by_table(rows, |bits| F8E4M3::from_bits(bits).to_f32())?,
            Element::F8E5M2 => by_table(rows, |bits| F8E5M2::from_bits(bits).to_f32())?,
            Element::I8 => widen(self, rows, |x: i8| x.into())?,
            Element::U8 => widen(self, rows, |x: u8| x.into())?,
            Element::Word => widen(self, rows, |x: i32| x as f32)?,
            Element::I64 => widen(self, rows, |x: i64| x as f32)?,
            Element::Blocks(blocks) => blocks.decode(&self.read(rows)?)?,
        };
        Ok(Rows::new(values, self.columns()))
    }

    pub fn all_values(&self) -> Result<Vec<f32>> {
        Ok(self.values(0..self.rows())?.into_values())
    }

    /// A run of the values, without regard to rows.
    pub fn flat(&self) -> Result<Self> {
        ensure!(self.strides.is_none(), UnsupportedFormat, "the packed tensor {} is strided", self.name);
        Ok(Self { shape: vec![self.count(), 1], ..self.clone() })
    }

    /// The same, a byte a row.
    pub fn flat_bytes(&self) -> Result<Self> {
        Ok(Self { element: Element::U8, shape: vec![self.bytes() as usize, 1], ..self.flat()? })
    }

    /// Shows the bytes of these rows to `visit` in pieces that fit the processor's cache.
    pub fn scan(&self, rows: Range<usize>, mut visit: impl FnMut(&[u8])) -> Result<()> {
        let row_bytes = self.size_of(self.columns());
        let height = ((256 << 10) / row_bytes).clamp(1, rows.len().max(1));
        let mut buffer = vec![0; height * row_bytes];
        for first in rows.clone().step_by(height) {
            let piece = &mut buffer[..height.min(rows.end - first) * row_bytes];
            self.read_into(first, piece)?;
            visit(piece);
        }
        Ok(())
    }
}
