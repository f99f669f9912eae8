//! bitsandbytes: 4-bit codes into a table, and int8 rows.

use std::ops::Range;

use serde::Deserialize;

use super::{Module, unsupported};
use crate::{
    checkpoint::{Precision, Weight, container::Element},
    domain::{Code, Result, Rows},
};

/// Kept as JSON in a tensor of bytes.
#[derive(Deserialize)]
struct State {
    shape: (usize, usize),
    blocksize: usize,
    nested_blocksize: Option<usize>,
    nested_offset: Option<f32>,
}

/// The matrix is one run of values, high half of a byte first. Each block has a scale, and the
/// scales may themselves be 8-bit codes with scales of their own.
pub fn four_bit(module: &Module<'_>) -> Result<Weight> {
    let state = module.find("weight.quant_state.bitsandbytes__nf4")?;
    let state = state.map_or_else(|| module.get("weight.quant_state.bitsandbytes__fp4"), Ok)?.flat_bytes()?;
    module.check(state.rows() <= 4096)?;
    let State { shape, blocksize, nested_blocksize, nested_offset } =
        serde_json::from_slice(&state.read(0..state.rows())?)
            .map_err(|error| Code::BadCheckpoint.because(format!("tensor {} is damaged: {error}", state.name)))?;
    let (codes, scales, levels) =
        (module.get("weight")?.flat_bytes()?, module.get("weight.absmax")?.flat()?, module.get("weight.quant_map")?);
    let count = shape.0.saturating_mul(shape.1);
    module.check(
        blocksize > 0
            && codes.rows() == count.div_ceil(2)
            && scales.rows() == count.div_ceil(blocksize)
            && levels.count() == 16,
    )?;
    let nested = nested_blocksize.map(|size| {
        let (outer, levels) = (module.get("weight.nested_absmax")?.flat()?, module.get("weight.nested_quant_map")?);
        module.check(
            size > 0
                && scales.element == Element::U8
                && outer.rows() == scales.rows().div_ceil(size)
                && levels.count() == 256,
        )?;
        Ok::<_, crate::domain::Error>((size, outer, levels.all_values()?))
    });
    let (nested, levels, name) = (nested.transpose()?, levels.all_values()?, codes.name.clone());
    let read = move |rows: Range<usize>| {
        let wanted = rows.start * shape.1..rows.end * shape.1;
        let covering = |range: &Range<usize>, size: usize| range.start / size..range.end.div_ceil(size);
        let blocks = covering(&wanted, blocksize);
        let mut scales = scales.values(blocks.clone())?.into_values();
        if let Some((size, outer, levels)) = &nested {
            let outer = outer.values(covering(&blocks, *size))?.into_values();
            for (block, scale) in blocks.clone().zip(&mut scales) {
                *scale =
                    levels[*scale as usize] * outer[block / size - blocks.start / size] + nested_offset.unwrap_or(0.0);
            }
        }
        let pairs: Vec<[f32; 2]> = codes
            .read::<u8>(covering(&wanted, 2))?
            .iter()
            .map(|byte| [levels[usize::from(byte >> 4)], levels[usize::from(byte & 15)]])
            .collect();
        let mut values = pairs.into_flattened();
        values.drain(..wanted.start % 2);
        values.truncate(wanted.len());
        let (first, rest) = values.split_at_mut((blocksize - wanted.start % blocksize).min(wanted.len()));
        for (block, scale) in std::iter::once(first).chain(rest.chunks_mut(blocksize)).zip(scales) {
            block.iter_mut().for_each(|value| *value *= scale);
        }
        Ok(Rows::new(values, shape.1))
    };
    Ok(Weight::computed(&name, Precision::Q4, shape, read))
}

/// `code · SCB / 127`, where SCB is the row's largest magnitude.
pub fn eight_bit(module: &Module<'_>) -> Result<Weight> {
    let (codes, largest) = (module.get("weight")?, module.get("SCB")?.flat()?);
    module.check(codes.element == Element::I8 && largest.rows() == codes.rows())?;
    if let Some(format) = module.find("weight_format")?
        && (format.count() != 1 || format.all_values()? != [0.0])
    {
        return Err(unsupported("bitsandbytes in a GPU's tiled layout"));
    }
    let (name, shape) = (codes.name.clone(), (codes.rows(), codes.columns()));
    let read = move |rows: Range<usize>| {
        let mut values = codes.values(rows.clone())?;
        for (row, largest) in values.iter_mut().zip(largest.values(rows)?.values()) {
            row.iter_mut().for_each(|value| *value *= largest / 127.0);
        }
        Ok(values)
    };
    Ok(Weight::computed(&name, Precision::Q8, shape, read))
}
