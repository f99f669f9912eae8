//! The large products that need no forward pass. They are in f32 or f64 on any device.

use candle_core::{DType, Tensor};
use faer::{
    Accum, Mat, Par,
    linalg::matmul::triangular::{BlockStructure, matmul},
};

use super::Compute;
use crate::{
    checkpoint::Weight,
    domain::{Error, Result, Rows},
};

impl Compute {
    /// `weight · vectorsᵀ`. The weights go to a GPU as the file has them, a block at a time.
    pub fn dots(&self, weight: &Weight, vectors: &Rows) -> Result<Rows> {
        if self.fused {
            return weight.dots(vectors);
        }
        let stored = if weight.is_transposed() { weight.transpose() } else { weight.clone() };
        let (columns, mut parts) = (self.upload(vectors.transposed())?, Vec::new());
        let height = (self.batch_bytes / (128 * stored.columns())).max(1);
        for first in (0..stored.rows()).step_by(height) {
            let rows = first..stored.rows().min(first + height);
            let block =
                Weight::tensor(&[&stored.narrow(rows.clone())])?.to_device(&self.device)?.to_dtype(DType::F32)?;
            let part = if weight.is_transposed() {
                let part = block.t()?.matmul(&columns.narrow(0, first, rows.len())?)?;
                parts.pop().into_iter().try_fold(part, |part, earlier: Tensor| part + earlier)?
            } else {
                block.matmul(&columns)?
            };
            parts.push(part);
        }
        Ok(Rows::new(Tensor::cat(&parts, 0)?.flatten_all()?.to_vec1()?, vectors.count()))
    }

    /// The lower triangle of `Σ xxᵀ` over the rows x of all the blocks.
    pub fn second_moment(&self, width: usize, blocks: impl Iterator<Item = Result<Rows>>) -> Result<Mat<f64>> {
        let (mut moment, mut on_device) = (Mat::zeros(width, width), None);
        for block in blocks {
            if self.fused {
                let (rows, whole, lower) =
                    (block?.to_f64(), BlockStructure::Rectangular, BlockStructure::TriangularLower);
                matmul(&mut moment, lower, Accum::Add, rows.transpose(), whole, &rows, whole, 1.0, Par::rayon(0));
            } else {
                let rows = self.upload(block?)?.to_dtype(DType::F64)?;
                on_device =
                    Some(on_device.into_iter().try_fold(rows.t()?.matmul(&rows)?, |part, sum: Tensor| part + sum)?);
            }
        }
        on_device.map_or(Ok(moment), |sum| {
            let values = sum.flatten_all()?.to_vec1::<f64>()?;
            Ok::<_, Error>(faer::MatRef::from_row_major_slice(&values, width, width).to_owned())
        })
    }
}
