//! Which part of the spectrum holds parts of speech.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use itertools::{Itertools, iproduct};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Band, Spectrum, multinomial::fit_and_predict, word_states::Context};
use crate::{
    analysis::{
        algebra::{gaussian, generator, orthonormal},
        statistics::{PairedTest, bootstrap},
    },
    datasets::Treebank,
    domain::{Progress, Result, Rows, ensure},
    engine::{Model, Site},
};

const SENTENCES: usize = 500;
const FEWEST_WORDS_A_TAG: usize = 30;
const DROPPED_TAGS: [&str; 4] = ["PUNCT", "SYM", "X", "_"];
const PERCENTAGES: [usize; 3] = [5, 10, 20];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FoldBy {
    /// Sentence i is held out in fold i mod `folds`.
    #[default]
    Sentence,
    /// Word i is, as in the paper. A sentence then has words on both sides.
    Word,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct PosSettings {
    pub c: f64,
    pub folds: usize,
    pub fold_by: FoldBy,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct PosProbing {
    pub sentences: usize,
    pub words: usize,
    /// How many words each tag has.
    pub tags: BTreeMap<String, usize>,
    /// What always answering the commonest tag scores.
    pub majority: f64,
    /// In the whole space.
    pub full: Accuracy,
    pub bands: Vec<BandAccuracy>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Accuracy {
    pub accuracy: f64,
    /// 95%, by a bootstrap over sentences.
    pub interval: [f64; 2],
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct BandAccuracy {
    /// Of the width.
    pub fraction: f64,
    pub dimensions: usize,
    pub top: Accuracy,
    pub bottom: Accuracy,
    /// In a random subspace of as many dimensions.
    pub random: Accuracy,
    /// Top less bottom, with its interval by a bootstrap over sentences.
    pub gap: f64,
    pub gap_interval: [f64; 2],
    /// From a paired t-test over sentences.
    pub p: Option<f64>,
}

/// Tagged words with their states.
struct Examples {
    states: Rows,
    sentences: Vec<usize>,
    labels: Vec<usize>,
    tags: BTreeMap<String, usize>,
}

fn examples(model: &Model, treebank: &Treebank, context: Context, progress: &Progress) -> Result<Examples> {
    let sentences = &treebank.sentences[..SENTENCES.min(treebank.sentences.len())];
    let counts = sentences.iter().flat_map(|sentence| &sentence.words).map(|(_, tag)| tag.as_str()).counts();
    let kept = counts
        .iter()
        .filter(|(tag, count)| **count >= FEWEST_WORDS_A_TAG && !DROPPED_TAGS.contains(tag))
        .map(|(tag, _)| *tag)
        .sorted()
        .collect_vec();
    ensure!(
        kept.len() >= 2,
        BadDataset,
        "the treebank's first {SENTENCES} sentences need two tags with {FEWEST_WORDS_A_TAG} words each"
    );
    let (mut sequences, mut words) = (Vec::new(), Vec::new());
    for (index, sentence) in sentences.iter().enumerate() {
        let (ranges, labels): (Vec<_>, Vec<_>) = sentence
            .words
            .iter()
            .filter_map(|(range, tag)| Some((range.clone(), kept.binary_search(&tag.as_str()).ok()?)))
            .unzip();
        let (sequence, found) = context.within(model, &sentence.text, &ranges)?;
        words.extend(labels.into_iter().zip(found).filter(|(_, found)| *found).map(|(label, _)| (index, label)));
        sequences.push(sequence);
    }
    let states = model.pool(&sequences, &[Site::Block(model.spec().layers - 1)], true, progress)?.remove(0);
    let (sentences, labels): (Vec<_>, Vec<_>) = words.into_iter().unzip();
    let tags = kept
        .iter()
        .enumerate()
        .map(|(label, tag)| (tag.to_string(), labels.iter().filter(|other| **other == label).count()))
        .collect();
    Ok(Examples { states, sentences, labels, tags })
}

pub fn probe(
    model: &Model,
    spectrum: &Spectrum,
    treebank: &Treebank,
    context: Context,
    settings: PosSettings,
    seed: u64,
    progress: &Progress,
) -> Result<PosProbing> {
    let width = spectrum.width();
    let sizes = PERCENTAGES.map(|percentage| width * percentage / 100);
    spectrum.check_bands(sizes[0])?;
    let examples =
        examples(model, treebank, context, &progress.span(0.0, 0.7).named("running the treebank's sentences"))?;
    let random = Rows::from_f64(
        orthonormal(gaussian(width, sizes[2], &mut generator(seed, "random subspace")).as_ref()).transpose(),
    );
    let bases = sizes.iter().flat_map(|&size| {
        [
            spectrum.vectors.slice(Band::Top.of(width, size)),
            spectrum.vectors.slice(Band::Bottom.of(width, size)),
            random.slice(0..size),
        ]
    });
    let spaces = [examples.states.clone()]
        .into_iter()
        .chain(bases.map(|basis| Rows::par_dots(examples.states.view(), basis)))
        .collect_vec();
    let right =
        cross_validate(&examples, &spaces, settings, &progress.span(0.7, 1.0).named("fitting part-of-speech probes"))?;

    let by_sentence = |right: &[bool]| {
        let sentences = right.iter().zip(&examples.sentences).chunk_by(|(_, sentence)| **sentence);
        sentences.into_iter().map(|(_, words)| words.filter(|(right, _)| **right).count() as f64).collect_vec()
    };
    let lengths = by_sentence(&vec![true; examples.labels.len()]);
    let accuracy = |counts: &[f64]| {
        let share = |chosen: &[usize]| {
            chosen.iter().map(|&at| counts[at]).sum::<f64>() / chosen.iter().map(|&at| lengths[at]).sum::<f64>()
        };
        Accuracy { accuracy: share(&(0..counts.len()).collect_vec()), interval: bootstrap(counts.len(), seed, share) }
    };
    let bands = itertools::izip!(PERCENTAGES, sizes, right[1..].chunks(3)).map(|(percentage, dimensions, right)| {
        let [top, bottom, random] = [0, 1, 2].map(|space| by_sentence(&right[space]));
        let gap = accuracy(&top.iter().zip(&bottom).map(|(top, bottom)| top - bottom).collect_vec());
        let p = PairedTest::of(&top, &bottom, seed).and_then(|test| test.p);
        let (top, bottom, random) = (accuracy(&top), accuracy(&bottom), accuracy(&random));
        BandAccuracy {
            fraction: percentage as f64 / 100.0,
            dimensions,
            top,
            bottom,
            random,
            gap: gap.accuracy,
            gap_interval: gap.interval,
            p,
        }
    });
    let (words, commonest) = (examples.labels.len(), examples.tags.values().copied().max().unwrap_or(0));
    let (full, bands) = (accuracy(&by_sentence(&right[0])), bands.collect());
    Ok(PosProbing {
        sentences: treebank.sentences.len().min(SENTENCES),
        words,
        majority: commonest as f64 / words as f64,
        full,
        bands,
        tags: examples.tags,
    })
}

/// For each space, whether each word is tagged rightly when it is held out.
fn cross_validate(
    examples: &Examples,
    spaces: &[Rows],
    settings: PosSettings,
    progress: &Progress,
) -> Result<Vec<Vec<bool>>> {
    let count = examples.labels.len();
    let fold_of = |word: usize| if settings.fold_by == FoldBy::Sentence { examples.sentences[word] } else { word } % settings.folds;
    ensure!(
        (0..count).map(fold_of).unique().count() == settings.folds,
        BadDataset,
        "the treebank has too few sentences for {} folds",
        settings.folds
    );
    let (fits, done) = (iproduct!(0..spaces.len(), 0..settings.folds).collect_vec(), AtomicUsize::new(0));
    let each = fits.par_iter().with_max_len(1).map(|&(space, fold)| {
        let (held_out, kept): (Vec<_>, Vec<_>) = (0..count).partition(|&word| fold_of(word) == fold);
        let (train, test, labels) = (
            spaces[space].select(kept.iter().copied()),
            spaces[space].select(held_out.iter().copied()),
            kept.iter().map(|&word| examples.labels[word]).collect_vec(),
        );
        let predicted = fit_and_predict(train, &labels, examples.tags.len(), test, settings.c, progress)?;
        progress.step(done.fetch_add(1, Relaxed), fits.len())?;
        Ok(held_out
            .into_iter()
            .zip(predicted)
            .map(|(word, label)| (space, word, label == examples.labels[word]))
            .collect_vec())
    });
    let mut right = vec![vec![false; count]; spaces.len()];
    each.collect::<Result<Vec<_>>>()?
        .into_iter()
        .flatten()
        .for_each(|(space, word, is_right)| right[space][word] = is_right);
    Ok(right)
}
