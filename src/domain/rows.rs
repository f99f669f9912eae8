//! The plain matrix that passes between checkpoints, the engine and the analyses.

use std::ops::Range;

use faer::{Accum, Mat, MatMut, MatRef, Par};

/// A row-major `f32` matrix: a list of vectors of one width.
#[derive(Clone, Debug, PartialEq)]
pub struct Rows {
    values: Vec<f32>,
    width: usize,
}

impl Rows {
    pub fn new(values: Vec<f32>, width: usize) -> Self {
        assert!(width > 0 && values.len().is_multiple_of(width), "ragged rows");
        Self { values, width }
    }

    pub fn zeros(count: usize, width: usize) -> Self {
        Self::new(vec![0.0; count * width], width)
    }

    pub fn stack<'a>(rows: impl IntoIterator<Item = &'a [f32]>, width: usize) -> Self {
        let mut all = Self::zeros(0, width);
        rows.into_iter().for_each(|row| all.push(row));
        all
    }

    pub fn from_f64(matrix: MatRef<'_, f64>) -> Self {
        Self::new(matrix.row_iter().flat_map(|row| row.iter().map(|&x| x as f32)).collect(), matrix.ncols())
    }

    pub fn push(&mut self, row: &[f32]) {
        assert_eq!(row.len(), self.width);
        self.values.extend_from_slice(row);
    }

    pub fn append(&mut self, more: Self) {
        assert_eq!(more.width, self.width);
        if self.values.is_empty() { *self = more } else { self.values.extend(more.values) }
    }

    pub fn count(&self) -> usize {
        self.values.len() / self.width
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn row(&self, index: usize) -> &[f32] {
        &self.values[index * self.width..][..self.width]
    }

    pub fn row_mut(&mut self, index: usize) -> &mut [f32] {
        &mut self.values[index * self.width..][..self.width]
    }

    pub fn iter(&self) -> std::slice::ChunksExact<'_, f32> {
        self.values.chunks_exact(self.width)
    }

    pub fn iter_mut(&mut self) -> std::slice::ChunksExactMut<'_, f32> {
        self.values.chunks_exact_mut(self.width)
    }

    pub fn select(&self, indices: impl IntoIterator<Item = usize>) -> Self {
        Self::stack(indices.into_iter().map(|index| self.row(index)), self.width)
    }

    pub fn values(&self) -> &[f32] {
        &self.values
    }

    pub fn into_values(self) -> Vec<f32> {
        self.values
    }

    pub fn view(&self) -> MatRef<'_, f32> {
        MatRef::from_row_major_slice(&self.values, self.count(), self.width)
    }

    pub fn view_mut(&mut self) -> MatMut<'_, f32> {
        let count = self.count();
        MatMut::from_row_major_slice_mut(&mut self.values, count, self.width)
    }

    pub fn slice(&self, rows: Range<usize>) -> MatRef<'_, f32> {
        self.view().subrows(rows.start, rows.len())
    }

    pub fn to_f64(&self) -> Mat<f64> {
        Mat::from_fn(self.count(), self.width, |i, j| self.values[i * self.width + j].into())
    }

    pub fn transposed(&self) -> Self {
        let mut flipped = Self::zeros(self.width, self.count());
        flipped.view_mut().copy_from(self.view().transpose());
        flipped
    }

    /// `left · rightᵀ`, on the calling thread.
    pub fn dots(left: MatRef<'_, f32>, right: MatRef<'_, f32>) -> Self {
        Self::product(left, right, Par::Seq)
    }

    /// The same on all cores, unless it is small.
    pub fn par_dots(left: MatRef<'_, f32>, right: MatRef<'_, f32>) -> Self {
        Self::product(left, right, if left.nrows() < 16 { Par::Seq } else { Par::rayon(0) })
    }

    fn product(left: MatRef<'_, f32>, right: MatRef<'_, f32>, threads: Par) -> Self {
        let mut product = Self::zeros(left.nrows(), right.nrows());
        faer::linalg::matmul::matmul(product.view_mut(), Accum::Replace, left, right.transpose(), 1.0, threads);
        product
    }
}
