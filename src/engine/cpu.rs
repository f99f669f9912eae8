//! The CPU's kernels: each reads its input once, on all cores.

use candle_core::{CpuStorage, Device, InplaceOp1, Layout, Storage, Tensor};
use faer::{Accum, MatMut, MatRef, Par, linalg::matmul::matmul};
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use super::{
    batch::Ancestry,
    compute::{Heads, Linear, Norm},
};
use crate::{
    checkpoint::{Activation, NormKind},
    domain::{
        Error, Result,
        simd::{self, vectorized},
    },
};

/// Rows that one task takes, in the row-wise kernels.
const ROWS_A_TASK: usize = 16;

/// Outputs whose weights are widened and multiplied together, while they are in the cache.
const OUTPUTS_A_TASK: usize = 96;

fn with_storage<R>(tensor: &Tensor, read: impl FnOnce(&CpuStorage, std::ops::Range<usize>) -> Result<R>) -> Result<R> {
    let (storage, layout) = tensor.storage_and_layout();
    match (&*storage, layout.contiguous_offsets()) {
        (Storage::Cpu(storage), Some((start, end))) => read(storage, start..end),
        _ => Err(Error::internal("a CPU kernel needs a contiguous tensor in main memory")),
    }
}

/// Lends a contiguous f32 tensor's values.
fn with_values<R>(tensor: &Tensor, read: impl FnOnce(&[f32]) -> Result<R>) -> Result<R> {
    with_storage(tensor, |storage, range| read(&storage.as_slice::<f32>()?[range]))
}

fn optional_values(tensor: Option<&Tensor>) -> Result<Vec<f32>> {
    tensor.map_or(Ok(Vec::new()), |tensor| with_values(tensor, |values| Ok(values.to_vec())))
}

/// Makes a matrix of `width` columns, each row from the same row of `input`.
#[inline(always)]
fn map_rows(input: &Tensor, width: usize, map: impl Fn(&[f32], &mut [f32]) + Sync) -> Result<Tensor> {
    let (rows, input_width) = input.dims2()?;
    let mut output = vec![0.0; rows * width];
    with_values(input, |input| {
        let tasks = input.par_chunks(ROWS_A_TASK * input_width).zip(output.par_chunks_mut(ROWS_A_TASK * width));
        tasks.for_each(|(input, output)| {
            vectorized(
                #[inline(always)]
                || {
                    for (input, output) in input.chunks(input_width).zip(output.chunks_mut(width)) {
                        map(input, output);
                    }
                },
            );
        });
        Ok(())
    })?;
    Ok(Tensor::from_vec(output, (rows, width), &Device::Cpu)?)
}

fn widen<'a>(storage: &'a CpuStorage, range: std::ops::Range<usize>, buffer: &'a mut Vec<f32>) -> Result<&'a [f32]> {
    match storage {
        CpuStorage::F16(values) => {
            buffer.resize(range.len(), 0.0);
            values[range].convert_to_f32_slice(buffer);
        }
        CpuStorage::BF16(values) => {
            buffer.resize(range.len(), 0.0);
            vectorized(
                #[inline(always)]
                || {
                    for (wide, value) in buffer.iter_mut().zip(&values[range]) {
                        *wide = f32::from_bits(u32::from(value.to_bits()) << 16);
                    }
                },
            );
        }
        _ => return Ok(&storage.as_slice::<f32>()?[range]),
    }
    Ok(buffer)
}

/// `input · weightsᵀ`, on the calling thread.
fn multiply(output: MatMut<'_, f32>, accumulate: Accum, input: MatRef<'_, f32>, weights: &[f32]) {
    let weights = MatRef::from_row_major_slice(weights, output.ncols(), input.ncols());
    matmul(output.transpose_mut(), accumulate, weights, input.transpose(), 1.0, Par::Seq);
}

pub(super) fn linear(input: &Tensor, linear: &Linear, onto: Option<&Tensor>) -> Result<Tensor> {
    let shape = (input.dim(0)?, linear.weight.dim(0)?);
    let (mut output, accumulate) = match onto {
        Some(_) => (optional_values(onto)?, Accum::Add),
        None => (vec![0.0; shape.0 * shape.1], Accum::Replace),
    };
    linear_into(input, linear, &mut output, accumulate)?;
    Ok(Tensor::from_vec(output, shape, &Device::Cpu)?)
}

pub(super) fn linear_into(input: &Tensor, linear: &Linear, output: &mut [f32], accumulate: Accum) -> Result<()> {
    let ((rows, inputs), outputs) = (input.dims2()?, linear.weight.dim(0)?);
    with_values(input, |input| {
        let input = MatRef::from_row_major_slice(input, rows, inputs);
        with_storage(&linear.weight, |weights, whole| {
            let parts = MatMut::from_row_major_slice_mut(output, rows, outputs).par_col_chunks_mut(OUTPUTS_A_TASK);
            parts.enumerate().try_for_each_init(Vec::new, |buffer, (task, part)| {
                let first = whole.start + task * OUTPUTS_A_TASK * inputs;
                let weights = widen(weights, first..first + part.ncols() * inputs, buffer)?;
                multiply(part, accumulate, input, weights);
                Ok(())
            })
        })
    })?;
    let bias = optional_values(linear.bias.as_ref())?;
    output.chunks_mut(outputs).for_each(|row| simd::add_scaled(row, 1.0, &bias));
    Ok(())
}

pub(super) fn norm(input: &Tensor, norm: &Norm) -> Result<Tensor> {
    let (gain, bias) = (optional_values(Some(&norm.gain))?, optional_values(norm.bias.as_ref())?);
    let width = gain.len() as f64;
    map_rows(
        input,
        gain.len(),
        #[inline(always)]
        |row, output| {
            let mean =
                if norm.kind == NormKind::Layer { (simd::sum(row, row, |x, _| x.into()) / width) as f32 } else { 0.0 };
            let variance = simd::sum(row, row, |x, _| f64::from(x - mean) * f64::from(x - mean)) / width;
            let scale = (variance + norm.eps).sqrt().recip() as f32;
            for ((output, x), gain) in output.iter_mut().zip(row).zip(&gain) {
                *output = (x - mean) * scale * gain;
            }
            simd::add_scaled(output, 1.0, &bias);
        },
    )
}

/// The projection and its activation in one step, a few neurons at a time, so that the projection
/// never leaves the cache. SiLU and the tanh form of GELU are both `x · sigmoid(ax + bx³)`.
pub(super) fn expand(input: &Tensor, linear: &Linear, activation: Activation, gated: bool) -> Result<Tensor> {
    let gelu = (8.0 / std::f32::consts::PI).sqrt();
    let (a, b) = if activation == Activation::Silu { (1.0, 0.0) } else { (gelu, gelu * 0.044_715) };
    let ((rows, inputs), halves) = (input.dims2()?, if gated { 2 } else { 1 });
    let (neurons, bias) = (linear.weight.dim(0)? / halves, optional_values(linear.bias.as_ref())?);
    let mut output = vec![0.0; rows * neurons];
    with_values(input, |input| {
        let input = MatRef::from_row_major_slice(input, rows, inputs);
        with_storage(&linear.weight, |weights, whole| {
            let parts = MatMut::from_row_major_slice_mut(&mut output, rows, neurons).par_col_chunks_mut(OUTPUTS_A_TASK);
            parts.enumerate().try_for_each_init(
                Default::default,
                |(buffer, sums): &mut (_, [Vec<f32>; 2]), (task, part)| {
                    let count = part.ncols();
                    for (half, sums) in sums.iter_mut().enumerate().take(halves) {
                        let first = half * neurons + task * OUTPUTS_A_TASK;
                        let weights = widen(
                            weights,
                            whole.start + first * inputs..whole.start + (first + count) * inputs,
                            buffer,
                        )?;
                        sums.resize(rows * count, 0.0);
                        multiply(MatMut::from_row_major_slice_mut(sums, rows, count), Accum::Replace, input, weights);
                        if let Some(bias) = bias.get(first..first + count) {
                            sums.chunks_mut(count).for_each(|row| simd::add_scaled(row, 1.0, bias));
                        }
                    }
                    let [active, up] = sums;
                    vectorized(
                        #[inline(always)]
                        || {
                            for x in active.iter_mut() {
                                *x /= 1.0 + simd::exp(-*x * (a + b * *x * *x));
                            }
                            for (x, up) in active.iter_mut().zip(&*up) {
                                *x *= up;
                            }
                        },
                    );
                    for (row, values) in part.row_iter_mut().zip(active.chunks(count)) {
                        row.try_as_row_major_mut()
                            .into_iter()
                            .for_each(|row| row.as_slice_mut().copy_from_slice(values));
                    }
                    Ok(())
                },
            )
        })
    })?;
    Ok(Tensor::from_vec(output, (rows, neurons), &Device::Cpu)?)
}

/// Turns each query and key head by its row's position.
struct Rotate<'a> {
    heads: Heads,
    rotation: &'a [f32],
    turning: usize,
    positions: &'a [u32],
}

impl InplaceOp1 for Rotate<'_> {
    fn name(&self) -> &'static str {
        "rotate"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
        let (CpuStorage::F32(qkv), Some((start, end))) = (storage, layout.contiguous_offsets()) else {
            candle_core::bail!("rotation needs a contiguous f32 tensor")
        };
        let (Heads { queries, keys, width, .. }, turning) = (self.heads, self.turning);
        let rows = qkv[start..end].par_chunks_mut((queries + 2 * keys) * width).zip(self.positions);
        rows.with_min_len(ROWS_A_TASK).for_each(|(row, &position)| {
            let (cosines, sines) = self.rotation[position as usize * turning..][..turning].split_at(turning / 2);
            for head in row.chunks_mut(width).take(queries + keys) {
                let (first, second) = head.split_at_mut(turning / 2);
                for (((x, y), cos), sin) in first.iter_mut().zip(second).zip(cosines).zip(sines) {
                    (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
                }
            }
        });
        Ok(())
    }
}

pub(super) fn attend(qkv: Tensor, heads: Heads, rotation: Option<&Tensor>, rows: &Ancestry) -> Result<Tensor> {
    if let Some(rotation) = rotation {
        let turning = rotation.dim(1)?;
        with_values(rotation, |rotation| {
            Ok(qkv.inplace_op1(&Rotate { heads, rotation, turning, positions: &rows.positions })?)
        })?;
    }
    let output_width = heads.queries * heads.width;
    let mut output = vec![0.0; rows.len() * output_width];
    with_values(&qkv, |qkv| {
        let tasks = output.par_chunks_mut(output_width).enumerate().with_min_len(ROWS_A_TASK);
        tasks.for_each_init(Default::default, |(lineage, scores): &mut (Vec<&[f32]>, Vec<f32>), (row, output)| {
            let stride = qkv.len() / rows.len();
            lineage.clear();
            lineage.extend(rows.lineage(row).take(heads.window).map(|row| &qkv[row * stride..][..stride]));
            scores.resize(lineage.len(), 0.0);
            vectorized(
                #[inline(always)]
                || attend_row(lineage, heads, scores, output),
            );
        });
        Ok(())
    })?;
    Ok(Tensor::from_vec(output, (rows.len(), output_width), &Device::Cpu)?)
}

/// `lineage` starts with the attending row itself.
#[inline(always)]
fn attend_row(lineage: &[&[f32]], heads: Heads, scores: &mut [f32], output: &mut [f32]) {
    let Heads { queries, keys, width, scale, cap, .. } = heads;
    for (head, output) in output.chunks_mut(width).enumerate() {
        let query = &lineage[0][head * width..][..width];
        let key_at = (queries + head / (queries / keys)) * width;
        for (score, row) in scores.iter_mut().zip(lineage) {
            *score = simd::dot(query, &row[key_at..][..width]) * scale as f32;
        }
        if let Some(cap) = cap {
            simd::soft_cap(scores, cap as f32);
        }
        let highest = scores.iter().fold(f32::NEG_INFINITY, |a, &b| a.max(b));
        for score in scores.iter_mut() {
            *score = simd::exp(*score - highest);
        }
        let total: f32 = scores.iter().sum();
        for (&score, row) in scores.iter().zip(lineage) {
            // Weights this small change nothing, and their products would be slow subnormals.
            if score >= 1e-20 || score.is_nan() {
                simd::add_scaled(output, score / total, &row[key_at + keys * width..][..width]);
            }
        }
    }
}
