//! Makes a model's fingerprint.

use itertools::Itertools;
use rayon::prelude::*;

use super::{AlignmentSection, COMMON_WORDS, Description, FINGERPRINT_VERSION, Fingerprint, NeuronSection};
use crate::{
    analysis::{
        attribution::{
            attention_sketch::{self, sketch},
            neuron_match::SAMPLED_NEURONS,
            patches,
            responses::{NeuronRows, Responses, WordRows},
        },
        bundle::BundleWriter,
    },
    checkpoint::{Checkpoint, Role},
    domain::{Digest, Progress, Result, Rows, Seed, ensure},
};

/// Four times what a match uses, so that enough are left in a suspect with another tokenizer.
pub const STORED_WORDS: usize = 1024;

impl Fingerprint {
    pub fn compute(checkpoint: &Checkpoint, model: Digest, seed: &Seed, progress: &Progress) -> Result<Vec<u8>> {
        let (spec, mut file) = (&checkpoint.spec, BundleWriter::default());
        let common = checkpoint.vocabulary()?.commonest(COMMON_WORDS.max(2 * spec.width));
        ensure!(
            !common.is_empty(),
            BadCheckpoint,
            "its tokenizer holds no lower-case Latin words, which the neuron match needs"
        );
        let drawn =
            common.iter().take(COMMON_WORDS).sorted_by_cached_key(|(word, _)| seed.rank("word", word.as_bytes()));
        let (words, ids): (Vec<_>, Vec<_>) = drawn.take(STORED_WORDS).map(|&(word, id)| (word.to_owned(), id)).unzip();
        let rows = WordRows::embedding(checkpoint, &ids)?;

        let samples = (0..spec.layers)
            .into_par_iter()
            .map(|layer| progress.check().and_then(|()| sample(checkpoint, &rows, layer, seed)));
        for (layer, (sampled, weights)) in samples.collect::<Result<Vec<_>>>()?.iter().enumerate() {
            file.indices(
                format!("neurons.{layer}.index"),
                &sampled.neurons.iter().map(|&neuron| neuron as u32).collect_vec(),
            );
            for (side, rows) in [
                ("input", &sampled.input),
                ("output", &sampled.output),
                ("reads", &weights.reads),
                ("writes", &weights.writes),
            ] {
                file.half_matrix(format!("neurons.{layer}.{side}"), rows);
            }
        }
        progress.at(0.5)?;

        let (common_words, common_ids): (Vec<String>, Vec<_>) =
            common.iter().map(|&(word, id)| (word.into(), id)).unzip();
        let scale = add_scaled(
            &mut file,
            "alignment.embeddings",
            checkpoint.get(Role::Embedding, None)?.weight.select(&common_ids)?,
        );
        if let Some(head) = WordRows::head(checkpoint, &ids)? {
            add_scaled(&mut file, "head.rows", head.rows().clone());
        }
        let sketches = sketch(checkpoint, &common_words[..common.len().min(attention_sketch::WORDS)], progress)?;
        for (layer, sketch) in sketches.iter().enumerate().filter_map(|(layer, sketch)| Some((layer, sketch.as_ref()?)))
        {
            file.vector(format!("attention.{layer}"), sketch);
        }
        let patches = patches::read(checkpoint)?;
        for (layer, patches) in patches.iter().enumerate() {
            patches.iter().for_each(|(name, patch)| file.matrix(format!("patches.{layer}.{name}"), &patch.values));
        }

        file.finish(&Description {
            version: FINGERPRINT_VERSION,
            model,
            seed: seed.hash(),
            outline: checkpoint.outline(),
            neurons: NeuronSection { words },
            alignment: AlignmentSection { words: common_words, scale },
            patches: patches
                .into_iter()
                .map(|layer| layer.into_iter().map(|(name, patch)| (name, patch.shape)).collect())
                .collect(),
            checksums: checkpoint.checksums(progress)?.clone(),
            recognised: spec.recognised,
        })
    }
}

/// Stores rows in f16 over their largest value, and gives that value.
fn add_scaled(file: &mut BundleWriter, name: &str, mut rows: Rows) -> f32 {
    let scale = rows.values().iter().fold(f32::MIN_POSITIVE, |largest, x| largest.max(x.abs()));
    rows.iter_mut().flatten().for_each(|x| *x /= scale);
    file.half_matrix(name.into(), &rows);
    scale
}

/// The first usable neurons of a secret shuffle. Copies of one already taken are passed over, or a
/// layer full of repeats would leave too few distinct neurons to recognise its child by.
fn sample(checkpoint: &Checkpoint, words: &WordRows, layer: usize, seed: &Seed) -> Result<(Responses, NeuronRows)> {
    let count: usize = checkpoint.mlps(layer).iter().map(|(reads, _)| reads.rows()).sum();
    let order = (0..count)
        .sorted_by_cached_key(|neuron| seed.rank("neuron", format!("{layer} {neuron}").as_bytes()))
        .collect_vec();
    let (mut sampled, mut weights) =
        (Responses::empty(words.rows().count()), NeuronRows::read(checkpoint, layer, &[])?);
    let (mut rest, mut step) = (order.as_slice(), SAMPLED_NEURONS + 8);
    while sampled.count() < SAMPLED_NEURONS && !rest.is_empty() {
        let (tried, later) = rest.split_at(step.min(rest.len()));
        let (rows, before) = (NeuronRows::read(checkpoint, layer, tried)?, sampled.count());
        sampled.add_distinct(&rows.responses(words), SAMPLED_NEURONS);
        for neuron in &mut sampled.neurons[before..] {
            weights.reads.push(rows.reads.row(*neuron));
            weights.writes.push(rows.writes.row(*neuron));
            *neuron = tried[*neuron];
        }
        (rest, step) = (later, (2 * step).min(4096));
    }
    Ok((sampled, weights))
}
