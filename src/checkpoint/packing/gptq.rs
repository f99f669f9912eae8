//! GPTQ and AWQ: `scale · (code - zero)`, stored with a row an input and a row of scales a group.

use std::ops::Range;

use itertools::Itertools;

use super::{Groups, Module, run_length, unpack, unpack_down};
use crate::{
    checkpoint::{Precision, Weight, container::Stored},
    domain::{Result, Rows},
};

/// Where each of eight outputs lies in an AWQ word.
const AWQ_ORDER: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

type Decode = Box<dyn Fn(Range<usize>) -> Result<Rows> + Send + Sync>;

pub fn gptq(module: &Module<'_>) -> Result<Weight> {
    let (codes, zeros) = (module.words("qweight")?, module.words("qzeros")?);
    let outputs = codes.columns();
    let bits = zeros.columns() * 32 / outputs;
    module.check(matches!(bits, 2 | 3 | 4 | 8) && zeros.columns() == (outputs * bits).div_ceil(32))?;
    let format =
        [&module.settings["checkpoint_format"], &module.settings["format"]].into_iter().find_map(|name| name.as_str());
    let lowered = !format.is_some_and(|format| format.eq_ignore_ascii_case("gptq_v2"));
    let (inputs, groups) = (codes.rows() * 32 / bits, zeros.rows());
    let read_zeros = move |groups: Range<usize>| {
        let mut words: Vec<u32> = zeros.read(groups.clone())?;
        // The first format stores each zero point less one. Where fields fill a word, packers subtract
        // from the whole word, and a zero point of 0 borrows from its neighbour.
        if lowered && bits != 3 {
            words.iter_mut().for_each(|word| *word = word.wrapping_add(u32::MAX / ((1 << bits) - 1)));
        }
        let mut fields = Rows::zeros(groups.len(), outputs);
        words.chunks(zeros.columns()).zip(fields.iter_mut()).for_each(|(words, fields)| unpack(words, bits, fields));
        if lowered && bits == 3 {
            fields.iter_mut().flatten().for_each(|zero| *zero = (*zero + 1.0) % 8.0);
        }
        Ok(fields)
    };
    let read_codes = move |inputs| unpack_down(&codes, bits, inputs);
    assemble(module, bits, [inputs, outputs, groups], Box::new(read_codes), Box::new(read_zeros))
}

pub fn awq(module: &Module<'_>) -> Result<Weight> {
    let (codes, zeros) = (module.words("qweight")?, module.words("qzeros")?);
    module.check(zeros.columns() == codes.columns())?;
    let sizes = [codes.rows(), codes.columns() * 8, zeros.rows()];
    let decoder = |packed: Stored| -> Decode {
        Box::new(move |rows| {
            let words: Vec<u32> = packed.read(rows)?;
            let fields: Vec<[f32; 8]> =
                words.iter().map(|word| AWQ_ORDER.map(|slot| (word >> (4 * slot) & 15) as f32)).collect();
            Ok(Rows::new(fields.into_flattened(), packed.columns() * 8))
        })
    };
    assemble(module, 4, sizes, decoder(codes), decoder(zeros))
}

fn assemble(
    module: &Module<'_>,
    bits: usize,
    [inputs, outputs, count]: [usize; 3],
    codes: Decode,
    zeros: Decode,
) -> Result<Weight> {
    let scales = module.get("scales")?;
    let stated = ["group_size", "q_group_size"].into_iter().filter_map(|key| module.settings[key].as_u64());
    let groups = module.listed_groups("g_idx", inputs, count)?.or(run_length(inputs, count, stated).map(Groups::Runs));
    module.check(scales.shape == [count, outputs] && groups.is_some())?;
    let (name, groups) = (module.get("qweight")?.name, groups.unwrap_or(Groups::Runs(inputs)));
    let read = move |rows: Range<usize>| {
        let (mut values, groups) = (codes(rows.clone())?, groups.of(rows)?);
        let (first, last) = groups.iter().copied().minmax().into_option().unwrap_or_default();
        let (scales, zeros) = (scales.values(first..last + 1)?, zeros(first..last + 1)?);
        for (row, group) in values.iter_mut().zip(groups) {
            for ((value, scale), zero) in row.iter_mut().zip(scales.row(group - first)).zip(zeros.row(group - first)) {
                *value = (*value - zero) * scale;
            }
        }
        Ok(values)
    };
    Ok(Weight::computed(&name, Precision::quantized(bits)?, (inputs, outputs), read).transpose())
}
