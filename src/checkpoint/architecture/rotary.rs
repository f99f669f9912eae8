//! Rotary positions: how fast each pair of a head's coordinates turns.

use std::f64::consts::TAU;

use serde_json::{Map, Value};

use super::{config::Config, decoder::not_implemented};
use crate::domain::{Code, Result, ensure};

/// Sections of a multimodal rotation all hold the same position for text, and transformers ignores `attn_factor`.
const KNOWN_FIELDS: &str = "rope_type type rope_theta partial_rotary_factor factor original_max_position_embeddings \
    low_freq_factor high_freq_factor attention_factor beta_fast beta_slow mscale mscale_all_dim truncate short_factor \
    long_factor attn_factor finetuned mrope_section mrope_interleaved full_attention sliding_attention";

#[derive(Clone, Debug, PartialEq)]
pub struct Rotary {
    /// Radians a position. With n of them, coordinate i turns with n + i, and those from 2n on stay.
    pub frequencies: Vec<f64>,
    /// What the sines and cosines are multiplied by.
    pub amplitude: f64,
    /// The longest sequence for which these hold. Past it, the scaling would turn the whole sequence otherwise.
    pub reach: usize,
}

struct Settings<'a> {
    config: &'a Config,
    fields: Map<String, Value>,
}

impl<'a> Settings<'a> {
    /// The newer spelling may give each kind of layer its own settings. Where both stand, the older wins.
    fn of(config: &'a Config, sliding: bool) -> Self {
        let newer = config.rope_parameters.clone().unwrap_or_default();
        let own = newer.get(if sliding { "sliding_attention" } else { "full_attention" }).and_then(Value::as_object);
        let older = config.rope_scaling.clone().filter(|fields| !fields.is_empty());
        let (mut fields, theta) = match config.rope_local_base_freq {
            Some(local) if sliding => (own.cloned().unwrap_or_default(), Some(local)),
            Some(_) => (
                own.unwrap_or(&newer).clone().into_iter().chain(older.into_iter().flatten()).collect(),
                config.rope_theta,
            ),
            None => (older.or(own.cloned()).unwrap_or(newer), config.rope_theta),
        };
        fields.retain(|_, value| !value.is_null());
        fields.entry("rope_theta").or_insert(theta.map(|theta| theta * config.rope_ratio.unwrap_or(1.0)).into());
        Self { config, fields }
    }

    fn optional(&self, key: &str) -> Option<f64> {
        self.fields.get(key).and_then(Value::as_f64).filter(|value| *value > 0.0)
    }

    fn number(&self, key: &str) -> Result<f64> {
        self.optional(key)
            .ok_or_else(|| Code::BadCheckpoint.because(format!("config.json's rotary settings need a positive {key}")))
    }

    fn share(&self) -> f64 {
        self.optional("partial_rotary_factor").or(self.config.partial_rotary_factor).unwrap_or(1.0)
    }

    /// The context that the model was first trained with.
    fn context(&self) -> f64 {
        let outer = self.config.original_max_position_embeddings.map(|context| context as f64);
        outer
            .or(self.optional("original_max_position_embeddings"))
            .unwrap_or(self.config.max_position_embeddings as f64)
    }

    fn stretch(&self) -> f64 {
        self.optional("factor").unwrap_or(self.config.max_position_embeddings as f64 / self.context())
    }

    /// Slow pairs are stretched and fast ones kept, with a ramp between. Gives the amplitude.
    fn yarn(&self, frequencies: &mut [f64]) -> Result<f64> {
        let (factor, theta, width) = (self.stretch(), self.number("rope_theta")?, 2.0 * frequencies.len() as f64);
        let pair_turning = |key, turns| {
            width * (self.context() / (self.optional(key).unwrap_or(turns) * TAU)).ln() / (2.0 * theta.ln())
        };
        let (mut low, mut high) = (pair_turning("beta_fast", 32.0), pair_turning("beta_slow", 1.0));
        if self.fields.get("truncate").is_none_or(|truncate| *truncate != false) {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(width - 1.0));
        for (pair, frequency) in frequencies.iter_mut().enumerate() {
            let stretched = ((pair as f64 - low) / if high == low { 0.001 } else { high - low }).clamp(0.0, 1.0);
            *frequency *= 1.0 - stretched + stretched / factor;
        }
        let gain = |weight: f64| 0.1 * weight * factor.max(1.0).ln() + 1.0;
        Ok(self
            .optional("mscale")
            .zip(self.optional("mscale_all_dim"))
            .map_or(gain(1.0), |(own, all)| gain(own) / gain(all)))
    }
}

fn divide(frequencies: &mut [f64], divisors: &[f64]) -> Result<()> {
    ensure!(
        divisors.len() == frequencies.len() && divisors.iter().all(|divisor| *divisor > 0.0),
        BadCheckpoint,
        "the rotary factors should be {} positive numbers",
        frequencies.len()
    );
    frequencies.iter_mut().zip(divisors).for_each(|(frequency, divisor)| *frequency /= divisor);
    Ok(())
}

impl Rotary {
    /// How many of a head's coordinates turn.
    pub(super) fn width(config: &Config) -> usize {
        (config.head_width() as f64 * Settings::of(config, false).share().min(1.0) + 1e-9) as usize
    }

    pub(super) fn read(config: &Config, sliding: bool) -> Result<Self> {
        let (settings, width) = (Settings::of(config, sliding), Self::width(config));
        if let Some(key) =
            settings.fields.keys().find(|key| !KNOWN_FIELDS.split_whitespace().any(|known| known == *key))
        {
            return Err(not_implemented(format!("the rotary setting {key:.60}")));
        }
        if settings.share() != 1.0 && !config.has_rotary_share {
            return Err(not_implemented("a partial_rotary_factor in a family that has none"));
        }
        ensure!(
            width > 0 && width.is_multiple_of(2),
            BadCheckpoint,
            "rotary positions need an even number of coordinates, not {width}"
        );
        let (theta, context) = (settings.number("rope_theta")?, settings.context());
        let mut frequencies: Vec<f64> =
            (0..width / 2).map(|pair| theta.powf(-2.0 * pair as f64 / width as f64)).collect();
        let (mut amplitude, mut reach) = (None, config.max_position_embeddings);
        let kind =
            ["rope_type", "type"].iter().find_map(|key| settings.fields.get(*key)?.as_str()).unwrap_or("default");
        match if kind == "yarn" && config.yarn_means_longrope { "longrope" } else { kind } {
            // Dynamic scaling begins past the longest input, which is refused.
            "default" | "dynamic" | "mrope" => {}
            "linear" => divide(&mut frequencies, &vec![settings.number("factor")?; width / 2])?,
            "llama3" => {
                let (factor, low, high) = (
                    settings.number("factor")?,
                    settings.number("low_freq_factor")?,
                    settings.number("high_freq_factor")?,
                );
                for frequency in &mut frequencies {
                    let kept = ((context * *frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                    *frequency *= kept + (1.0 - kept) / factor;
                }
            }
            "yarn" => amplitude = Some(settings.yarn(&mut frequencies)?),
            "longrope" | "su" => {
                let factors = settings.fields.get("short_factor").and_then(Value::as_array).into_iter().flatten();
                divide(&mut frequencies, &factors.filter_map(Value::as_f64).collect::<Vec<_>>())?;
                (amplitude, reach) =
                    (Some((1.0 + settings.stretch().max(1.0).ln() / context.ln()).sqrt()), reach.min(context as usize));
            }
            other => return Err(not_implemented(format!("{other:?} rotary scaling"))),
        }
        config.frequency_divisors.iter().try_for_each(|divisors| divide(&mut frequencies, divisors))?;
        let amplitude = amplitude.map_or(1.0, |implied| settings.optional("attention_factor").unwrap_or(implied));
        Ok(Self { frequencies, amplitude, reach })
    }
}
