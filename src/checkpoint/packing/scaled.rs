//! Packings with a row an output and a grid of scales over it: fp8, compressed-tensors and MLX.

use std::{ops::Range, sync::Arc};

use serde_json::Value;

use super::{Groups, Module, run_length, unpack, unpack_down, unsupported};
use crate::{
    checkpoint::{
        Precision, Weight,
        container::{Element, Stored},
    },
    domain::{Result, Rows},
};

/// What shifts the codes of a cell of the grid.
enum Shift {
    /// Subtracted before scaling.
    Constant(f32),
    Zeros(Stored),
    /// The same in fields of this many bits, which run down the columns.
    PackedZeros(Stored, usize),
    /// Added after scaling.
    Biases(Stored),
}

/// The settings of each of compressed-tensors' groups of modules.
fn schemes(settings: &Value) -> impl Iterator<Item = &Value> {
    settings["config_groups"].as_object().into_iter().flatten().map(|(_, group)| &group["weights"])
}

/// The sizes that the config gives to a cell of the grid, along rows (0) or columns (1).
fn stated_sizes(settings: &Value, axis: usize) -> impl Iterator<Item = u64> {
    let own = schemes(settings).flat_map(move |scheme| {
        [&scheme["block_structure"][axis], if axis == 1 { &scheme["group_size"] } else { &Value::Null }]
    });
    own.chain([&settings["weight_block_size"][axis]]).filter_map(Value::as_u64)
}

fn field_reader(packed: Stored, bits: usize, inputs: usize) -> impl Fn(Range<usize>) -> Result<Rows> {
    move |rows| {
        let (words, mut fields) = (packed.read::<u32>(rows.clone())?, Rows::zeros(rows.len(), inputs));
        words.chunks(packed.columns()).zip(fields.iter_mut()).for_each(|(words, fields)| unpack(words, bits, fields));
        Ok(fields)
    }
}

/// fp8 or int8 values, one to a byte.
pub fn narrow_values(module: &Module<'_>, values: Stored, scales: Stored) -> Result<Weight> {
    let stated = schemes(module.settings).filter_map(|scheme| scheme["num_bits"].as_u64()).max().unwrap_or(8);
    let precision = if values.element == Element::I8 { Precision::quantized(stated as usize)? } else { Precision::Fp8 };
    let shift = module.find("weight_zero_point")?.map_or(Shift::Constant(0.0), Shift::Zeros);
    let (name, shape) = (values.name.clone(), (values.rows(), values.columns()));
    assemble(module, &name, precision, shape, scales, shift, move |rows| values.values(rows))
}

/// compressed-tensors' `pack-quantized`: signed codes, stored with half their range added.
pub fn packed_integers(module: &Module<'_>) -> Result<Weight> {
    if module.get("weight_packed")?.element == Element::U8 {
        return Err(unsupported("compressed-tensors as NVFP4 or MXFP4"));
    }
    let (packed, shape) = (module.words("weight_packed")?, module.get("weight_shape")?);
    module.check(shape.count() == 2)?;
    let shape = shape.all_values().map(|shape| (shape[0] as usize, shape[1] as usize))?;
    let mut stated =
        schemes(module.settings).filter_map(|scheme| scheme["num_bits"].as_u64()).map(|bits| bits as usize);
    let bits = stated.find(|bits| shape.1.saturating_mul(*bits).div_ceil(32) == packed.columns()).unwrap_or(0);
    module.check(bits > 0 && shape.0 == packed.rows())?;
    let (precision, middle) = (Precision::quantized(bits)?, (1 << (bits - 1)) as f32);
    let (name, fields) = (packed.name.clone(), field_reader(packed, bits, shape.1));
    let (shift, lowered_by) = match module.find("weight_zero_point")? {
        Some(zeros) if zeros.element == Element::Word => (Shift::PackedZeros(zeros, bits), 0.0),
        Some(zeros) => (Shift::Zeros(zeros), middle),
        None => {
            let symmetric = schemes(module.settings).any(|scheme| scheme["symmetric"] != false);
            (symmetric.then_some(Shift::Constant(middle)).ok_or_else(|| module.missing("weight_zero_point"))?, 0.0)
        }
    };
    let codes = move |rows| {
        let mut codes = fields(rows)?;
        codes.iter_mut().flatten().for_each(|code| *code -= lowered_by);
        Ok(codes)
    };
    assemble(module, &name, precision, shape, module.get("weight_scale")?, shift, codes)
}

/// `scale · code + bias`. A module may have settings of its own, under its name.
pub fn mlx(module: &Module<'_>) -> Result<Weight> {
    let own = &module.settings[module.stem];
    let setting = |key: &str| if own[key].is_null() { &module.settings[key] } else { &own[key] };
    if let Some(mode) = setting("mode").as_str().filter(|mode| *mode != "affine") {
        return Err(unsupported(format!("mlx as {mode}")));
    }
    let (packed, scales) = (module.words("weight")?, module.get("scales")?);
    let [bits, group] = ["bits", "group_size"].map(|key| setting(key).as_u64().unwrap_or(0) as usize);
    let (precision, inputs) = (Precision::quantized(bits)?, scales.columns().saturating_mul(group));
    module.check(inputs.saturating_mul(bits) == packed.columns() * 32)?;
    let (name, shape) = (packed.name.clone(), (packed.rows(), inputs));
    assemble(
        module,
        &name,
        precision,
        shape,
        scales,
        Shift::Biases(module.get("biases")?),
        field_reader(packed, bits, inputs),
    )
}

fn assemble(
    module: &Module<'_>,
    name: &Arc<str>,
    precision: Precision,
    (outputs, inputs): (usize, usize),
    scales: Stored,
    shift: Shift,
    codes: impl Fn(Range<usize>) -> Result<Rows> + Send + Sync + 'static,
) -> Result<Weight> {
    // A vector of scales has one for each output.
    let as_grid = |cells: Stored| if cells.shape.len() < 2 { cells.flat() } else { Ok(cells) };
    let scales = as_grid(scales)?;
    Precision::of(&scales)?;
    let (grid, shift) = (
        [scales.rows(), scales.columns()],
        match shift {
            Shift::Zeros(zeros) => Shift::Zeros(as_grid(zeros)?),
            other => other,
        },
    );
    let height = run_length(outputs, grid[0], stated_sizes(module.settings, 0));
    let runs = run_length(inputs, grid[1], stated_sizes(module.settings, 1)).map(Groups::Runs);
    let groups = module.listed_groups("weight_g_idx", inputs, grid[1])?.or(runs);
    module.check(
        height.is_some()
            && groups.is_some()
            && match &shift {
                Shift::Constant(_) => true,
                Shift::Zeros(cells) | Shift::Biases(cells) => cells.shape == grid,
                Shift::PackedZeros(zeros, bits) => zeros.shape == [(grid[0] * bits).div_ceil(32), grid[1]],
            },
    )?;
    let (height, groups) = (height.unwrap_or(1), groups.unwrap_or(Groups::Runs(inputs)));
    let read = move |rows: Range<usize>| {
        let cells = rows.start / height..rows.end.div_ceil(height);
        let (mut values, scales, groups) = (codes(rows.clone())?, scales.values(cells.clone())?, groups.of(0..inputs)?);
        let shifts = match &shift {
            Shift::Constant(zero) => Rows::new(vec![*zero; scales.values().len()], grid[1]),
            Shift::Zeros(stored) | Shift::Biases(stored) => stored.values(cells.clone())?,
            Shift::PackedZeros(zeros, bits) => unpack_down(zeros, *bits, cells.clone())?,
        };
        let runs: Vec<(usize, usize)> = groups.chunk_by(|a, b| a == b).map(|run| (run[0], run.len())).collect();
        for (row, mut values) in rows.zip(values.iter_mut()) {
            let (scales, shifts) = (scales.row(row / height - cells.start), shifts.row(row / height - cells.start));
            for &(group, length) in &runs {
                let (zero, bias) =
                    if matches!(shift, Shift::Biases(_)) { (0.0, shifts[group]) } else { (shifts[group], 0.0) };
                let (run, scale) = (values.split_off_mut(..length).unwrap_or_default(), scales[group]);
                run.iter_mut().for_each(|value| *value = (*value - zero) * scale + bias);
            }
        }
        Ok(values)
    };
    Ok(Weight::computed(name, precision, (outputs, inputs), read))
}
