//! Sparse autoencoders in four formats, reduced to one form.

use std::path::PathBuf;

use itertools::Itertools;
use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::{NamedFile, sae_tensors::Tensors};
use crate::domain::{Code, Error, Result, Rows, ensure, fail};

const CONFIGS: [&str; 2] = ["cfg.json", "hyperparams.json"];
const WEIGHTS: [&str; 4] = ["params.npz", "final.safetensors", "sae_weights.safetensors", "sae.safetensors"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum SaeFormat {
    GemmaScope,
    LlamaScope,
    SaeLens,
    Sparsify,
}

/// What is done to a state before it meets the encoder.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scaling {
    By(f32),
    /// To the length sqrt(d).
    ToConstantNorm,
    /// To mean 0 and deviation 1.
    LayerNorm,
}

/// How a feature's activation follows from `p`, its dot product with the state.
pub enum Gate {
    /// `relu(p + b)` where that is over the feature's threshold. With thresholds of 0 it is a plain ReLU.
    Jump(Vec<f32>),
    /// The k largest of `(p + b) · scale`, through a ReLU.
    TopK { k: usize, scale: Vec<f32> },
    /// `relu(p · scale + magnitude_bias)` where `p + b` is positive.
    Gated { scale: Vec<f32>, magnitude_bias: Vec<f32> },
}

pub struct Sae {
    pub format: SaeFormat,
    /// How many blocks have run where it reads the residual stream, if its files or their folder say.
    pub depth: Option<usize>,
    /// Whether it was trained on a residual stream with its mean removed.
    pub centres: bool,
    pub scaling: Scaling,
    /// Taken from the scaled state.
    pub offset: Vec<f32>,
    /// A row a feature, as is the decoder.
    pub encoder: Rows,
    pub bias: Vec<f32>,
    pub gate: Gate,
    pub decoder: Rows,
}

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

impl Sae {
    pub fn worth_keeping(path: &str) -> bool {
        let name = base_name(path);
        !name.starts_with('.') && (CONFIGS.contains(&name) || WEIGHTS.contains(&name) || name.ends_with(".npy"))
    }

    /// The paths that make the one autoencoder among `paths`.
    pub fn choose(mut paths: Vec<String>) -> Result<Vec<String>> {
        paths.retain(|path| Self::worth_keeping(path));
        if let Some(name) = paths.iter().map(|path| base_name(path)).duplicates().next() {
            fail!(BadDataset, "there are several autoencoders (more than one {name}); name or send one folder");
        }
        Ok(paths)
    }

    /// `files` are those chosen, each under its path in the upload or repository.
    pub fn read(files: &[(String, PathBuf)]) -> Result<Self> {
        let (mut tensors, mut config) = (Tensors::default(), Value::Null);
        for (path, file) in files {
            let name = base_name(path);
            let read = if CONFIGS.contains(&name) {
                read_config(file).map(|read| config = read)
            } else {
                tensors.read(name, file)
            };
            read.map_err(|error| error.about(name))?;
        }
        let has = |wanted: &str| files.iter().any(|(path, _)| base_name(path) == wanted);
        let mut sae = match (has("hyperparams.json"), has("cfg.json"), tensors.has("W_enc")) {
            (true, _, _) => llama_scope(&mut tensors, &config)?,
            (_, true, true) => sae_lens(&mut tensors, &config)?,
            (_, true, false) => sparsify(&mut tensors, &config)?,
            (_, _, true) if !has("sae_weights.safetensors") => gemma_scope(&mut tensors)?,
            _ => fail!(
                BadDataset,
                "no whole autoencoder was found; send params.npz, or hyperparams.json with final.safetensors, or cfg.json with sae_weights.safetensors or sae.safetensors"
            ),
        };
        let hook =
            [&config["hook_point_in"], &config["metadata"]["hook_name"], &config["hook_name"], &config["hook_point"]]
                .into_iter()
                .find_map(Value::as_str);
        sae.depth = hook.map_or_else(|| depth_of_folder(&files[0].0), |hook| depth_of_hook(hook).map(Some))?;
        Ok(sae)
    }

    pub fn summary(&self) -> Value {
        serde_json::json!({"format": self.format, "width": self.encoder.width(), "features": self.bias.len(), "layer": self.depth.and_then(|depth| depth.checked_sub(1))})
    }

    /// A plain ReLU autoencoder, which each format then adjusts.
    fn new(format: SaeFormat, encoder: Rows, decoder: Rows, tensors: &mut Tensors, bias: &str) -> Result<Self> {
        let (features, width) = (encoder.count(), encoder.width());
        ensure!(
            (decoder.count(), decoder.width()) == (features, width),
            BadDataset,
            "the encoder has {features} features of width {width}, and the decoder {} of width {}",
            decoder.count(),
            decoder.width()
        );
        let (bias, gate) = (tensors.vector(bias, features)?, Gate::Jump(vec![0.0; features]));
        Ok(Self {
            format,
            depth: None,
            centres: false,
            scaling: Scaling::By(1.0),
            offset: vec![0.0; width],
            encoder,
            bias,
            gate,
            decoder,
        })
    }

    fn decoder_norms(&self) -> Vec<f32> {
        self.decoder.iter().map(|row| row.iter().map(|x| x * x).sum::<f32>().sqrt()).collect()
    }

    fn top_k(&self, k: &Value, by_decoder_norm: bool) -> Result<Gate> {
        let Some(k) = k.as_u64().filter(|&k| k > 0) else { fail!(BadDataset, "cfg.json gives no k") };
        Ok(Gate::TopK {
            k: k as usize,
            scale: if by_decoder_norm { self.decoder_norms() } else { vec![1.0; self.bias.len()] },
        })
    }
}

fn read_config(path: &std::path::Path) -> Result<Value> {
    ensure!(path.metadata()?.len() <= 1 << 20, TooLarge, "it is over the limit of 1 MiB");
    let text = NamedFile { name: String::new(), bytes: std::fs::read(path)? }.text()?;
    serde_json::from_str(&text).map_err(|error| Code::BadDataset.because(format!("it is not valid JSON: {error}")))
}

fn gemma_scope(tensors: &mut Tensors) -> Result<Sae> {
    let sae =
        Sae::new(SaeFormat::GemmaScope, tensors.take("W_enc")?.transposed(), tensors.take("W_dec")?, tensors, "b_enc")?;
    Ok(Sae { gate: Gate::Jump(tensors.vector("threshold", sae.bias.len())?), ..sae })
}

/// Its threshold applies to the unscaled activation times the decoder's norm, as SAELens's loader has it.
fn llama_scope(tensors: &mut Tensors, config: &Value) -> Result<Sae> {
    let sae = Sae::new(
        SaeFormat::LlamaScope,
        tensors.take("encoder.weight")?,
        tensors.take("decoder.weight")?.transposed(),
        tensors,
        "encoder.bias",
    )?;
    let (Some(norm), Some(threshold)) = (
        config["dataset_average_activation_norm"]["in"].as_f64().filter(|&norm| norm > 0.0),
        config["jump_relu_threshold"].as_f64(),
    ) else {
        fail!(BadDataset, "hyperparams.json needs dataset_average_activation_norm.in and jump_relu_threshold")
    };
    let (scale, activation) =
        ((sae.encoder.width() as f64).sqrt() / norm, config["act_fn"].as_str().unwrap_or("jumprelu"));
    ensure!(
        activation.eq_ignore_ascii_case("jumprelu"),
        UnsupportedFormat,
        "the Llama Scope activation {activation:?} is not supported"
    );
    let by_norm = config["sparsity_include_decoder_norm"] != false;
    let thresholds =
        sae.decoder_norms().iter().map(|&norm| (threshold * scale) as f32 / if by_norm { norm } else { 1.0 }).collect();
    Ok(Sae { scaling: Scaling::By(scale as f32), gate: Gate::Jump(thresholds), ..sae })
}

fn sae_lens(tensors: &mut Tensors, config: &Value) -> Result<Sae> {
    let old_top_k = [&config["activation_fn_str"], &config["activation_fn"]].contains(&&"topk".into());
    let architecture = if old_top_k { "topk" } else { config["architecture"].as_str().unwrap_or("standard") };
    let bias = if architecture == "gated" { "b_gate" } else { "b_enc" };
    let mut sae =
        Sae::new(SaeFormat::SaeLens, tensors.take("W_enc")?.transposed(), tensors.take("W_dec")?, tensors, bias)?;
    let features = sae.bias.len();
    sae.gate = match architecture {
        "standard" => sae.gate,
        "jumprelu" => Gate::Jump(tensors.vector("threshold", features)?),
        "topk" => sae.top_k(
            if config["k"].is_null() { &config["activation_fn_kwargs"]["k"] } else { &config["k"] },
            config["rescale_acts_by_decoder_norm"] == true,
        )?,
        "gated" => Gate::Gated {
            scale: tensors.vector("r_mag", features)?.iter().map(|r| r.exp()).collect(),
            magnitude_bias: tensors.vector("b_mag", features)?,
        },
        other => fail!(
            UnsupportedFormat,
            "the SAELens architecture {other:?} is not supported; these are: standard, jumprelu, topk, gated"
        ),
    };
    sae.scaling = match config["normalize_activations"].as_str() {
        None if config["normalize_activations"] != true => Scaling::By(1.0),
        Some("none") => Scaling::By(1.0),
        Some("constant_norm_rescale") => Scaling::ToConstantNorm,
        Some("layer_norm") => Scaling::LayerNorm,
        _ => fail!(
            UnsupportedFormat,
            "normalize_activations is {}, whose factor is not in the files; save the autoencoder again with it folded into the weights",
            config["normalize_activations"]
        ),
    };
    if config["apply_b_dec_to_input"] != false {
        sae.offset = tensors.vector("b_dec", sae.offset.len())?;
    }
    sae.centres = [config, &config["metadata"]]
        .iter()
        .any(|part| part["model_from_pretrained_kwargs"]["center_writing_weights"] == true);
    Ok(sae)
}

fn sparsify(tensors: &mut Tensors, config: &Value) -> Result<Sae> {
    let plain =
        config["transcode"] != true && config["activation"].as_str().is_none_or(|activation| activation == "topk");
    ensure!(plain, UnsupportedFormat, "of sparsify's models, only top-k autoencoders are supported");
    let sae = Sae::new(
        SaeFormat::Sparsify,
        tensors.take("encoder.weight")?,
        tensors.take("W_dec")?,
        tensors,
        "encoder.bias",
    )?;
    Ok(Sae { offset: tensors.vector("b_dec", sae.offset.len())?, gate: sae.top_k(&config["k"], false)?, ..sae })
}

fn not_residual(place: &str) -> Error {
    Code::UnsupportedFormat
        .because(format!("the autoencoder reads {place}; only the residual stream between blocks is supported"))
}

fn depth_of_hook(hook: &str) -> Result<usize> {
    let parts = hook.split('.').collect_vec();
    let (layer, after) = match parts[..] {
        ["blocks", layer, "hook_resid_pre"] => (layer, false),
        ["blocks", layer, "hook_resid_post"] | [.., "layers" | "h", layer] => (layer, true),
        _ => return Err(not_residual(hook)),
    };
    layer.parse::<u16>().map(|layer| usize::from(layer) + usize::from(after)).map_err(|_| not_residual(hook))
}

/// Gemma Scope and sparsify name the layer only in a folder: `layer_20/` and `layers.10/`.
fn depth_of_folder(path: &str) -> Result<Option<usize>> {
    let pattern = Regex::new(r"(?:^|/)(?:layer_|(?:\w+\.)?layers\.|(?:\w+\.)?h\.)(\d{1,4})(\.[^/]+)?/")
        .map_err(Error::internal)?;
    let Some(found) = pattern.captures(path) else { return Ok(None) };
    if found.get(2).is_some()
        || ["-mlp", "-att", "-transcoders"].iter().any(|site| path.contains("gemma-scope") && path.contains(site))
    {
        return Err(not_residual(path));
    }
    Ok(found[1].parse::<usize>().ok().map(|layer| layer + 1))
}
