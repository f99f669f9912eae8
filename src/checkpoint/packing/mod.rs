//! Quantised packings: from the tensors of one module to its matrix.
//!
//! Sizes are taken from the tensors wherever they tell, since a config may give each module its own.

mod bitsandbytes;
mod gptq;
mod scaled;

use serde_json::Value;

use super::{
    Weight,
    container::{Element, Stored, TensorIndex},
};
use crate::domain::{Code, Error, Result, ensure, fail};

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
enum Method {
    /// Floats, or fp8 with or without scales.
    Plain,
    Fp8,
    Gptq,
    Awq,
    CompressedTensors,
    Mlx,
    Bitsandbytes,
}

pub struct Packing {
    method: Method,
    settings: Value,
}

fn unsupported(what: impl std::fmt::Display) -> Error {
    Code::UnsupportedFormat
        .because(format!("the weights are packed by {what}, which is not supported; save them as f32, f16 or bf16"))
}

impl Packing {
    /// `settings` is the config's `quantization_config`, or null.
    pub fn read(settings: Value) -> Result<Self> {
        let text = |key: &str| settings[key].as_str().map(str::to_lowercase);
        let has = |key: &str| !settings[key].is_null();
        // Older tools did not name their method.
        let unnamed = [
            ("load_in_4bit", "bitsandbytes"),
            ("load_in_8bit", "bitsandbytes"),
            ("w_bit", "awq"),
            ("desc_act", "gptq"),
            ("group_size", "mlx"),
        ];
        let guessed = unnamed.into_iter().find(|(key, _)| has(key)).map(|(_, name)| name.into());
        let name = text("quant_method").or(guessed);
        let (method, variant, known): (_, _, &[&str]) = match name.as_deref() {
            None if settings.is_null() => (Method::Plain, None, &[]),
            Some("fp8" | "fbgemm_fp8") => (Method::Fp8, None, &[]),
            Some("bitsandbytes") => (Method::Bitsandbytes, None, &[]),
            Some("gptq") if settings["is_marlin_format"] == true => return Err(unsupported("GPTQ's marlin format")),
            Some("gptq") => (Method::Gptq, text("checkpoint_format").or(text("format")), &["gptq", "gptq_v2"]),
            Some("awq") => (Method::Awq, text("version").or(text("format")), &["gemm"]),
            Some("mlx") => (Method::Mlx, text("mode"), &["affine"]),
            Some("compressed-tensors") => (
                Method::CompressedTensors,
                text("format"),
                &["dense", "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"],
            ),
            other => return Err(unsupported(other.unwrap_or("an unnamed method"))),
        };
        if let Some(variant) = variant.filter(|variant| !known.contains(&variant.as_str())) {
            return Err(unsupported(format!("{method} as {variant}")));
        }
        let sparse = settings["sparsity_config"]["format"].as_str().filter(|format| *format != "dense");
        let rotated = ["transform_config", "rotation"].into_iter().find(|key| match &settings[key] {
            Value::Object(fields) => !fields.is_empty(),
            other => other.is_string(),
        });
        match sparse.or(rotated) {
            Some(extra) => Err(unsupported(format!("{method} with {extra}"))),
            None => Ok(Self { method, settings }),
        }
    }

    pub fn name(&self) -> Option<String> {
        (self.method != Method::Plain).then(|| self.method.to_string())
    }

    /// The matrix of the module `stem`, or with `expert` one of a stack. The flag says that a packer
    /// gave it a row an output, whatever the family's habit.
    pub fn matrix(&self, index: &TensorIndex, stem: &str, expert: Option<usize>) -> Result<Option<(Weight, bool)>> {
        let module = Module { index, stem, expert, settings: &self.settings };
        let has = |part| module.name(part).is_some();
        let packed = match self.method {
            Method::Gptq if has("qweight") => gptq::gptq(&module)?,
            Method::Awq if has("qweight") => gptq::awq(&module)?,
            Method::CompressedTensors if has("weight_packed") => scaled::packed_integers(&module)?,
            Method::Mlx if has("scales") => scaled::mlx(&module)?,
            Method::Bitsandbytes if has("weight.absmax") => bitsandbytes::four_bit(&module)?,
            Method::Bitsandbytes if has("SCB") => bitsandbytes::eight_bit(&module)?,
            _ if has("qweight") || has("weight_packed") => {
                fail!(UnsupportedFormat, "{stem} is packed, but config.json has no quantization_config that says how")
            }
            _ => {
                let Some(weight) = module.find("weight")? else { return Ok(None) };
                let is_narrow = matches!(weight.element, Element::F8E4M3 | Element::F8E5M2 | Element::I8);
                match module.find("weight_scale_inv")?.or(module.find("weight_scale")?) {
                    Some(scales) if is_narrow => scaled::narrow_values(&module, weight, scales)?,
                    _ if is_narrow && self.method != Method::Plain => return Err(module.missing("weight_scale")),
                    _ => return Ok(Some((Weight::stored(&weight)?, false))),
                }
            }
        };
        Ok(Some((packed, true)))
    }

    /// The tensor that stands for the module `stem`, if there is one.
    pub fn main_tensor<'a>(index: &'a TensorIndex, stem: &str) -> Option<&'a Stored> {
        [".weight", ".qweight", ".weight_packed", ""].iter().find_map(|end| index.get(&format!("{stem}{end}")))
    }

    /// The module that a tensor stands for, if it is a module's main one.
    pub fn stem(name: &str) -> Option<&str> {
        [".weight", ".qweight", ".weight_packed"].iter().find_map(|end| name.strip_suffix(end))
    }
}

/// The tensors of one matrix.
struct Module<'a> {
    index: &'a TensorIndex,
    stem: &'a str,
    expert: Option<usize>,
    settings: &'a Value,
}

impl Module<'_> {
    /// Stacked experts are a bare parameter, with no `.weight`.
    fn name(&self, part: &str) -> Option<&Stored> {
        let bare = || self.index.get(&format!("{}{}", self.stem, part.strip_prefix("weight")?));
        self.index.get(&format!("{}.{part}", self.stem)).or_else(bare)
    }

    fn find(&self, part: &str) -> Result<Option<Stored>> {
        let Some(whole) = self.name(part) else { return Ok(None) };
        whole.check_readable()?;
        self.expert.map_or_else(|| Ok(whole.clone()), |expert| whole.slice(expert)).map(Some)
    }

    fn missing(&self, part: &str) -> Error {
        Code::BadCheckpoint.because(format!("tensor {}.{part} is missing from the weights", self.stem))
    }

    fn get(&self, part: &str) -> Result<Stored> {
        self.find(part)?.ok_or_else(|| self.missing(part))
    }

    /// A matrix of 32-bit words.
    fn words(&self, part: &str) -> Result<Stored> {
        let stored = self.get(part)?;
        ensure!(
            stored.element == Element::Word,
            UnsupportedFormat,
            "tensor {} is packed in {:?} values, and only 32-bit words are supported",
            stored.name,
            stored.element
        );
        Ok(stored)
    }

    fn check(&self, sizes_agree: bool) -> Result<()> {
        ensure!(
            sizes_agree,
            BadCheckpoint,
            "the packed tensors of {} do not fit each other, or the config's quantisation settings",
            self.stem
        );
        Ok(())
    }

    /// The group of each input, where the file lists them.
    fn listed_groups(&self, part: &str, inputs: usize, groups: usize) -> Result<Option<Groups>> {
        let Some(listed) = self.find(part)? else { return Ok(None) };
        self.check(listed.count() == inputs)?;
        Ok(Some(Groups::Listed(listed, groups)))
    }
}

/// Which scale each input has.
enum Groups {
    /// Runs of this length.
    Runs(usize),
    /// As a tensor says, of this many groups.
    Listed(Stored, usize),
}

impl Groups {
    fn of(&self, inputs: std::ops::Range<usize>) -> Result<Vec<usize>> {
        match self {
            Self::Runs(length) => Ok(inputs.map(|input| input / length).collect()),
            Self::Listed(listed, count) => {
                let groups = &listed.all_values()?[inputs];
                let known = groups.iter().all(|group| (0.0..*count as f32).contains(group));
                ensure!(known, BadCheckpoint, "tensor {} names a group that has no scale", listed.name);
                Ok(groups.iter().map(|&group| group as usize).collect())
            }
        }
    }
}

/// The length of the runs that cut `size` into `count`: the one stated if it does so, or else an exact one.
fn run_length(size: usize, count: usize, mut stated: impl Iterator<Item = u64>) -> Option<usize> {
    let fitting = stated.find(|&length| length > 0 && size.div_ceil(length as usize) == count);
    fitting.map(|length| length as usize).or(size.is_multiple_of(count).then(|| size / count))
}

/// Fields of `bits` bits, lowest first, which may straddle two words.
fn unpack(words: &[u32], bits: usize, fields: &mut [f32]) {
    #[inline(always)]
    fn whole<const BITS: usize>(words: &[u32], fields: &mut [f32]) {
        for (fields, word) in fields.chunks_mut(32 / BITS).zip(words) {
            for (slot, field) in fields.iter_mut().enumerate() {
                *field = (word >> (slot * BITS) & ((1 << BITS) - 1)) as f32;
            }
        }
    }
    match bits {
        4 => whole::<4>(words, fields),
        8 => whole::<8>(words, fields),
        _ => {
            for (index, field) in fields.iter_mut().enumerate() {
                let (word, shift) = (index * bits / 32, index * bits % 32);
                *field = straddling(words[word], words.get(word + 1).copied().unwrap_or(0), shift, bits);
            }
        }
    }
}

#[inline(always)]
fn straddling(low: u32, high: u32, shift: usize, bits: usize) -> f32 {
    (((u64::from(high) << 32 | u64::from(low)) >> shift) as u32 & ((1 << bits) - 1)) as f32
}

/// The field at `index` of each column of a matrix whose fields run down its columns.
fn unpack_down(packed: &Stored, bits: usize, indices: std::ops::Range<usize>) -> Result<crate::domain::Rows> {
    let (first, width) = (indices.start * bits / 32, packed.columns());
    let words: Vec<u32> = packed.read(first..(indices.end * bits).div_ceil(32))?;
    let mut fields = Vec::with_capacity(indices.len() * width);
    for index in indices {
        let low = &words[(index * bits / 32 - first) * width..];
        let high = if low.len() > width { &low[width..] } else { low };
        fields
            .extend(low[..width].iter().zip(high).map(|(&low, &high)| straddling(low, high, index * bits % 32, bits)));
    }
    Ok(crate::domain::Rows::new(fields, width))
}
