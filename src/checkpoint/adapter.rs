//! A LoRA adapter, applied to its base's matrices as they are read.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    sync::OnceLock,
};

use faer::{Accum, Par, linalg::matmul::matmul};
use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Affine, ModelFiles, Weight, container::TensorIndex, files::ADAPTER_CONFIG};
use crate::domain::{Code, Result, Rows, ensure, fail};

/// Settings that only say what was trained, or how. The tensors show what came of them.
const HARMLESS: &str = "task_type auto_mapping peft_version inference_mode r rank_pattern target_modules exclude_modules \
    lora_dropout fan_in_fan_out bias lora_bias modules_to_save layers_to_transform layers_pattern megatron_core \
    eva_config qalora_group_size ensure_weight_tying runtime_config merge_weights unsloth_fixed";

/// Other ways to begin an adapter move part of the base into it, so the published base is the wrong one.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

/// What an adapter holds for a module, by how the tensor's name ends.
const PARTS: [(&str, Part); 13] = [
    (".lora_A.weight", Part::Down),
    (".lora_B.weight", Part::Up),
    (".lora_B.bias", Part::UpBias),
    (".lora_embedding_A", Part::Down),
    (".lora_embedding_B", Part::Up),
    (".lora_magnitude_vector", Part::Magnitude),
    (".lora_magnitude_vector.weight", Part::Magnitude),
    (".base_layer.weight", Part::Weight),
    (".base_layer.bias", Part::Bias),
    (".modules_to_save.weight", Part::Weight),
    (".modules_to_save.bias", Part::Bias),
    (".weight", Part::Weight),
    (".bias", Part::Bias),
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Down,
    Up,
    UpBias,
    Magnitude,
    /// Saved whole, in place of the base's.
    Weight,
    Bias,
}

#[derive(Deserialize)]
pub struct AdapterConfig {
    /// As the adapter's maker typed it: a Hub id, or a path on their machine.
    pub base_model_name_or_path: Option<String>,
    pub revision: Option<String>,
    peft_type: Option<String>,
    lora_alpha: Option<f32>,
    alpha_pattern: Option<Map<String, Value>>,
    use_rslora: Option<bool>,
    use_dora: Option<bool>,
    init_lora_weights: Option<Value>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl AdapterConfig {
    pub(super) fn read(files: &ModelFiles) -> Result<Self> {
        let config: Self = serde_path_to_error::deserialize(files.json(ADAPTER_CONFIG)?)
            .map_err(|error| Code::BadCheckpoint.because(format!("{ADAPTER_CONFIG}: {error}")))?;
        let kind = config.peft_type.as_deref().unwrap_or("unnamed");
        let start =
            config.init_lora_weights.as_ref().and_then(Value::as_str).filter(|start| !PLAIN_STARTS.contains(start));
        let is_set =
            |value: &Value| !(value.is_null() || *value == false || *value == json!({}) || *value == json!([]));
        let mut others = config
            .others
            .iter()
            .filter(|(key, value)| is_set(value) && !HARMLESS.split_whitespace().contains(&key.as_str()));
        let refused = (kind != "LORA").then(|| format!("the {kind} method"));
        match refused.or(start.map(|start| format!("a {start} start"))).or(others.next().map(|(key, _)| key.clone())) {
            Some(what) => fail!(
                UnsupportedFormat,
                "the adapter uses {what}, which is not supported; merge it into its base and save that"
            ),
            None => Ok(config),
        }
    }
}

pub(super) struct Adapter {
    config: AdapterConfig,
    alphas: Vec<(regex::Regex, f32)>,
    /// By the module's name written backwards, so that names with one ending lie together.
    modules: BTreeMap<String, BTreeMap<Part, Weight>>,
    applied: RefCell<BTreeSet<String>>,
}

fn backwards(name: &str) -> String {
    name.rsplit('.').map(|part| format!("{part}.")).collect()
}

/// Parts of a wrapper that the language model does not pass through, and spare copies of the base's modules.
fn is_beside_the_decoder(name: &str) -> bool {
    let starts = ["vis", "audio", "multi_modal", "mm_projector", "score", "classifier", "v_head", "original_module"];
    name.split('.').any(|part| starts.iter().any(|start| part.starts_with(start)))
}

impl Adapter {
    pub fn read(files: &ModelFiles) -> Result<Self> {
        let (config, index) = (AdapterConfig::read(files)?, TensorIndex::read(&files.adapter)?);
        let mut modules = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (name, stored) in
            index.names().filter(|name| !is_beside_the_decoder(name)).filter_map(|name| Some((name, index.get(name)?)))
        {
            let Some((module, part)) = PARTS.iter().find_map(|(end, part)| Some((name.strip_suffix(end)?, *part)))
            else {
                fail!(UnsupportedFormat, "the adapter's tensor {name} is of a kind that is not supported")
            };
            modules.entry(backwards(module)).or_default().insert(part, Weight::stored(stored)?);
        }
        let patterns = config.alpha_pattern.iter().flatten();
        ensure!(patterns.clone().count() <= 4096, TooLarge, "{ADAPTER_CONFIG} has over 4096 alpha patterns");
        let alphas = patterns.map(|(pattern, alpha)| {
            let pattern = regex::RegexBuilder::new(&format!(r"^(.*\.)?({pattern})$")).size_limit(64 << 10).build().ok();
            pattern.zip(alpha.as_f64().map(|alpha| alpha as f32))
        });
        let Some(alphas) = alphas.collect() else {
            fail!(BadCheckpoint, "{ADAPTER_CONFIG} has an alpha_pattern that cannot be used")
        };
        Ok(Self { config, alphas, modules, applied: RefCell::default() })
    }

    /// The module whose name ends in `local`, as the adapter changes it. `base` and the result have a
    /// row an output; `flipped` says that saved weights have a row an input, and `lookup` that it is an embedding.
    pub fn apply(&self, local: &str, mut base: Affine, flipped: bool, lookup: bool) -> Result<Affine> {
        let ending = backwards(local);
        let found =
            self.modules.range(ending.clone()..).take_while(|(name, _)| name.starts_with(&ending)).at_most_one();
        let found =
            found.map_err(|_| Code::BadCheckpoint.because(format!("the adapter has several modules named {local}")))?;
        let Some((key, parts)) = found else { return Ok(base) };
        self.applied.borrow_mut().insert(key.clone());
        if let Some(saved) = parts.get(&Part::Weight) {
            base.weight = if flipped { saved.transpose() } else { saved.clone() };
        }
        base.bias = parts.get(&Part::Bias).cloned().or(base.bias);
        let (down, up) = match (parts.get(&Part::Down), parts.get(&Part::Up)) {
            (Some(down), Some(up)) => (down, up),
            (None, None) => return Ok(base),
            _ => fail!(BadCheckpoint, "the adapter has only one of the two matrices of {local}"),
        };
        let (weight, magnitude) =
            (if lookup { base.weight.transpose() } else { base.weight }, parts.get(&Part::Magnitude));
        let per_output =
            |part| parts.get(&part).is_none_or(|vector| (vector.rows(), vector.columns()) == (weight.rows(), 1));
        ensure!(
            (up.rows(), up.columns(), down.columns()) == (weight.rows(), down.rows(), weight.columns())
                && per_output(Part::Magnitude)
                && per_output(Part::UpBias)
                && magnitude.is_some() == (self.config.use_dora == Some(true)),
            BadCheckpoint,
            "the adapter's {local} does not fit its config or the base's {} x {} matrix; is this the right base?",
            weight.rows(),
            weight.columns()
        );
        let scale = self.scale(key, down.rows());
        let mut weight = add_product(&weight, up.clone(), down.clone(), scale);
        if let Some(magnitude) = magnitude {
            weight = with_row_lengths(&weight, magnitude.clone());
        }
        if let Some(added) = parts.get(&Part::UpBias) {
            let Some(bias) = base.bias.filter(|bias| bias.rows() == added.rows()) else {
                fail!(UnsupportedFormat, "the adapter adds a bias to {local}, which has none in the base")
            };
            let one = Weight::computed(&"1".into(), added.precision(), (1, 1), |_| Ok(Rows::new(vec![1.0], 1)));
            base.bias = Some(add_product(&bias, added.clone(), one, scale));
        }
        Ok(Affine { weight: if lookup { weight.transpose() } else { weight }, bias: base.bias })
    }

    /// α / r, or α / √r for rsLoRA.
    fn scale(&self, key: &str, rank: usize) -> f32 {
        let name = key.split_terminator('.').rev().join(".");
        let name = name.strip_prefix("base_model.model.").unwrap_or(&name);
        let own = self.alphas.iter().find(|(pattern, _)| pattern.is_match(name)).map(|(_, alpha)| *alpha);
        let rank = if self.config.use_rslora == Some(true) { (rank as f32).sqrt() } else { rank as f32 };
        own.or(self.config.lora_alpha).unwrap_or(8.0) / rank
    }

    /// A module that found no place in the base would be silently left out.
    pub fn check_applied(&self) -> Result<()> {
        let applied = self.applied.borrow();
        match self.modules.iter().find(|(key, _)| !applied.contains(*key)).and_then(|(_, parts)| parts.values().next())
        {
            Some(part) => fail!(
                BadCheckpoint,
                "the adapter's {} fits no matrix of the base; is this the right base?",
                part.name()
            ),
            None => Ok(()),
        }
    }
}

/// `weight + scale · up · down`. The factors are read anew for each block, so that they take no memory between.
fn add_product(weight: &Weight, up: Weight, down: Weight, scale: f32) -> Weight {
    weight.map(move |row, column, block| {
        let up = Weight::widened(&[&up.narrow(row..row + block.nrows())])?;
        let down = Weight::widened(&[&down.transpose().narrow(column..column + block.ncols())])?;
        matmul(block, Accum::Add, up.view(), down.view().transpose(), scale, Par::Seq);
        Ok(())
    })
}

/// DoRA keeps each row's direction and sets its length.
fn with_row_lengths(weight: &Weight, lengths: Weight) -> Weight {
    let (whole, kept) = (weight.clone(), OnceLock::new());
    let factors = move || -> Result<Vec<f32>> {
        let mut squares = vec![0.0; whole.rows()];
        whole.for_each_block(|row, _, block| {
            squares[row..].iter_mut().zip(block.row_iter()).for_each(|(sum, row)| *sum += row.squared_norm_l2());
            Ok(())
        })?;
        let factor = |(length, square): (f32, f32)| if square > 0.0 { length / square.sqrt() } else { 0.0 };
        Ok(lengths.vector()?.into_iter().zip(squares).map(factor).collect())
    };
    weight.map(move |row, _, block| {
        let factors = kept.get_or_init(&factors).as_ref().map_err(Clone::clone)?;
        block.row_iter_mut().zip(&factors[row..]).for_each(|(row, factor)| row.iter_mut().for_each(|x| *x *= factor));
        Ok(())
    })
}
