//! Finds, among many vectors of unit length, the one most nearly parallel to another.

use candle_core::Tensor;

use super::Compute;
use crate::domain::{
    Result, Rows,
    simd::{self, vectorized},
};

/// Vectors whose dot products with all the rows are held at once.
const BLOCK: usize = 256;
/// A search by signs compares this many bytes of them,
const SIGN_BYTES: usize = 32;
/// and then takes the exact dot product with the best of every so many rows.
const ROWS_A_CANDIDATE: usize = 256;

/// Rows to be searched, with a copy on the GPU if there is one.
pub struct Bank<'a> {
    rows: &'a Rows,
    on_device: Option<(&'a Compute, Tensor)>,
}

/// A row, and the absolute value of its dot product with the vector.
pub type Nearest = (usize, f32);

impl<'a> Bank<'a> {
    pub fn on_host(rows: &'a Rows) -> Self {
        Self { rows, on_device: None }
    }

    pub fn new(rows: &'a Rows, compute: &'a Compute) -> Result<Self> {
        let copy = (!compute.fused && rows.count() > 0).then(|| compute.upload(rows.clone())).transpose()?;
        Ok(Self { rows, on_device: copy.map(|copy| (compute, copy)) })
    }

    /// One for each vector, or none if there are no rows.
    pub fn nearest(&self, vectors: &Rows) -> Result<Vec<Nearest>> {
        let (count, mut best) = (if self.rows.count() == 0 { 0 } else { vectors.count() }, Vec::new());
        for first in (0..count).step_by(BLOCK) {
            let block = first..count.min(first + BLOCK);
            if let Some((compute, rows)) = &self.on_device {
                let dots = compute.upload(vectors.select(block.clone()))?.matmul(&rows.t()?)?;
                let found = dots.abs()?.argmax(1)?.to_vec1::<u32>()?;
                best.extend(
                    found.into_iter().zip(block).map(|(row, vector)| self.exactly(row as usize, vectors.row(vector))),
                );
                continue;
            }
            let dots = Rows::dots(vectors.slice(block), self.rows.view());
            vectorized(
                #[inline(always)]
                || {
                    for row in dots.iter() {
                        let largest = simd::max(row, row, |x, _| x.abs());
                        let holds = |part: &[f32]| part.iter().fold(false, |found, x| found | (x.abs() == largest));
                        let part = row.chunks(64).position(holds).unwrap_or(0) * 64;
                        best.push((part + row[part..].iter().position(|x| x.abs() == largest).unwrap_or(0), largest));
                    }
                },
            );
        }
        Ok(best)
    }

    #[inline(always)]
    fn exactly(&self, row: usize, vector: &[f32]) -> Nearest {
        (row, simd::dot(self.rows.row(row), vector).abs())
    }

    /// The same at a fraction of the cost on a CPU, by how many coordinates agree in sign. It finds a
    /// row that stands out, and may miss one that is only the best of many poor ones.
    pub fn likely_nearest(&self, vectors: &Rows) -> Result<Vec<Nearest>> {
        if self.on_device.is_some() || self.rows.count() == 0 {
            return self.nearest(vectors);
        }
        // A byte of many rows lies together, so that one instruction counts the bits of 32 rows.
        let mut blocks = vec![[[0; ROWS_A_CANDIDATE]; SIGN_BYTES]; self.rows.count().div_ceil(ROWS_A_CANDIDATE)];
        for (row, vector) in self.rows.iter().enumerate() {
            let planes = blocks[row / ROWS_A_CANDIDATE].iter_mut().zip(signs(vector));
            planes.for_each(|(plane, byte)| plane[row % ROWS_A_CANDIDATE] = byte);
        }
        let half = (self.rows.width().min(8 * SIGN_BYTES) / 2) as u8;
        let mut best = Vec::with_capacity(vectors.count());
        vectorized(
            #[inline(always)]
            || {
                for vector in vectors.iter() {
                    let (own, mut nearest) = (signs(vector), (0, -1.0));
                    for (first, planes) in (0..).step_by(ROWS_A_CANDIDATE).zip(&blocks) {
                        let (mut differing, mut leader) = ([0u8; ROWS_A_CANDIDATE], 0);
                        for (ours, plane) in own.iter().zip(planes) {
                            for row in 0..ROWS_A_CANDIDATE {
                                differing[row] = differing[row].saturating_add((ours ^ plane[row]).count_ones() as u8);
                            }
                        }
                        let real = &differing[..ROWS_A_CANDIDATE.min(self.rows.count() - first)];
                        for (row, count) in real.iter().enumerate() {
                            leader = leader.max(u16::from(count.abs_diff(half)) << 8 | row as u16);
                        }
                        let candidate = self.exactly(first + usize::from(leader & 0xff), vector);
                        nearest = if candidate.1 > nearest.1 { candidate } else { nearest };
                    }
                    best.push(nearest);
                }
            },
        );
        Ok(best)
    }
}

#[inline(always)]
fn signs(vector: &[f32]) -> [u8; SIGN_BYTES] {
    let mut bytes = [0; SIGN_BYTES];
    for (byte, values) in bytes.iter_mut().zip(vector.chunks(8)) {
        *byte = values.iter().enumerate().fold(0, |bits, (bit, x)| bits | u8::from(x.is_sign_negative()) << bit);
    }
    bytes
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn every_way_of_searching_finds_a_noisy_or_flipped_copy() {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let rows = Rows::new((0..1000 * 200).map(|_| random.random_range(-1.0..1.0)).collect(), 200);
        let wanted = (0..300).map(|index| index * 37 % 1000).collect_vec();
        let mut vectors = rows.select(wanted.iter().copied());
        for (index, vector) in vectors.iter_mut().enumerate() {
            vector.iter_mut().for_each(|x| *x = *x * [1.0, -1.0][index % 2] + random.random_range(-1.0..1.0));
        }
        let (host, compute) = (Bank::on_host(&rows), Compute::portable());
        let exact = host.nearest(&vectors).unwrap();
        assert_eq!(exact.iter().map(|(row, _)| *row).collect_vec(), wanted);
        for found in [host.likely_nearest(&vectors), Bank::new(&rows, &compute).unwrap().nearest(&vectors)] {
            let same = |(ours, exact): (&Nearest, &Nearest)| ours.0 == exact.0 && (ours.1 - exact.1).abs() < 1e-3;
            assert_eq!(found.unwrap().iter().zip(&exact).filter(|pair| same(*pair)).count(), 300);
        }
    }
}
