//! Runs the neuron match over every layer of a suspect and of all references.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use itertools::Itertools;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    Fingerprint, NeuronMatch,
    neuron_match::{PairCount, SAMPLED_NEURONS, screen},
    responses::{Responses, WordRows},
    verdict::Evidence,
};
use crate::{
    checkpoint::{Checkpoint, Vocabulary},
    domain::{Depth, Progress, Result},
};

/// How many words a match uses.
const WORDS: usize = 256;

/// Below this many, correlations are too coarse to mean anything.
const FEWEST_WORDS: usize = 32;

/// A quick job shares this many neurons among all reference layers, with at most 8 and at least 1 to a layer.
const SCREEN_NEURONS: usize = 1024;

/// A search of fewer multiplications than this is not worth screening.
const CHEAP_SEARCH: usize = 4_000_000_000;

/// References searched in one reading of the suspect at `full`, which holds all their samples.
const FULL_COHORT: usize = 32;

/// How the layer pairs were searched.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Search {
    /// Each layer pair was first tried with this many of its 64 neurons, and counted in full if any
    /// agreed. Null if every pair was counted in full.
    pub screened_with: Option<usize>,
}

/// References that share enough words with the suspect and each other to use one set of its responses.
struct Cohort<'a> {
    members: Vec<usize>,
    words: Vec<&'a String>,
}

fn cohorts<'a>(vocabulary: &Vocabulary, references: &[&'a Fingerprint], limit: usize) -> Vec<Cohort<'a>> {
    let mut cohorts: Vec<Cohort<'a>> = Vec::new();
    'next: for (index, reference) in references.iter().enumerate() {
        let own = reference.words().iter().filter(|word| vocabulary.id(word).is_some()).collect_vec();
        for cohort in cohorts.iter_mut().filter(|cohort| cohort.members.len() < limit) {
            let shared = cohort.words.iter().copied().filter(|word| reference.column(word).is_some()).collect_vec();
            if shared.len() >= WORDS.min(own.len().max(cohort.words.len())) {
                cohort.words = shared;
                cohort.members.push(index);
                continue 'next;
            }
        }
        cohorts.push(Cohort { members: vec![index], words: own });
    }
    cohorts.iter_mut().for_each(|cohort| cohort.words.truncate(WORDS));
    cohorts
}

/// The evidence on each reference, in order.
pub fn compare(
    suspect: &Checkpoint,
    references: &[&Fingerprint],
    depth: Depth,
    progress: &Progress,
) -> Result<(Vec<Evidence>, Search)> {
    let layers: usize = references.iter().map(|reference| reference.outline().layers).sum();
    let products = 2 * layers * SAMPLED_NEURONS * WORDS * suspect.spec.layers * suspect.spec.neurons;
    let screened = depth == Depth::Quick && products > CHEAP_SEARCH;
    let search = Search { screened_with: screened.then(|| (SCREEN_NEURONS / layers).clamp(1, 8)) };
    let cohorts = cohorts(suspect.vocabulary()?, references, if screened { usize::MAX } else { FULL_COHORT });
    let mut found = Vec::new();
    for (index, cohort) in cohorts.iter().enumerate() {
        let members = cohort.members.iter().map(|&member| references[member]).collect_vec();
        let evidence = search_cohort(suspect, &members, &cohort.words, search, &progress.part(index, cohorts.len()))?;
        found.extend(cohort.members.iter().zip(evidence));
    }
    Ok((found.into_iter().sorted_by_key(|(member, _)| **member).map(|(_, evidence)| evidence).collect(), search))
}

/// One layer of one reference.
struct Source<'a> {
    reference: &'a Fingerprint,
    columns: &'a [usize],
    layer: usize,
}

impl Source<'_> {
    fn responses(&self, count: usize) -> Result<Responses> {
        self.reference.responses(self.layer, count, self.columns)
    }
}

enum Prepared {
    Whole(Vec<Responses>),
    /// A few neurons of every source in one matrix, and the source of each row.
    Screen(Responses, Vec<usize>),
}

impl Prepared {
    fn new(sources: &[Source<'_>], words: usize, search: Search) -> Result<Self> {
        let count = search.screened_with.unwrap_or(SAMPLED_NEURONS);
        let samples = sources.par_iter().map(|source| source.responses(count)).collect::<Result<Vec<_>>>()?;
        if search.screened_with.is_none() {
            return Ok(Self::Whole(samples));
        }
        let (mut stacked, mut owners) = (Responses::empty(words), Vec::new());
        for (source, sample) in samples.iter().enumerate() {
            (0..sample.count()).for_each(|row| stacked.push(sample, row));
            owners.resize(stacked.count(), source);
        }
        Ok(Self::Screen(stacked, owners))
    }

    /// One suspect layer against every source.
    fn count(&self, sources: &[Source<'_>], layer: &Responses, progress: &Progress) -> Result<Vec<Option<PairCount>>> {
        match self {
            Self::Whole(samples) => {
                samples.iter().map(|sample| progress.check().map(|()| Some(PairCount::of(sample, layer)))).collect()
            }
            Self::Screen(stacked, owners) => {
                let mut counts = vec![None; sources.len()];
                for source in screen(stacked, layer).into_iter().map(|row| owners[row]).dedup() {
                    progress.check()?;
                    counts[source] = Some(PairCount::of(&sources[source].responses(SAMPLED_NEURONS)?, layer));
                }
                Ok(counts)
            }
        }
    }
}

fn search_cohort(
    suspect: &Checkpoint,
    references: &[&Fingerprint],
    words: &[&String],
    search: Search,
    progress: &Progress,
) -> Result<Vec<Evidence>> {
    let columns = references
        .iter()
        .map(|reference| words.iter().filter_map(|word| reference.column(word)).collect_vec())
        .collect_vec();
    let sources = references.iter().zip(&columns);
    let sources = sources
        .flat_map(|(reference, columns)| {
            (0..reference.outline().layers).map(move |layer| Source { reference, columns, layer })
        })
        .collect_vec();
    let layers = suspect.spec.layers;
    let (counts, distinct): (Vec<_>, Vec<_>) = if words.len() < FEWEST_WORDS {
        (vec![vec![None; sources.len()]; layers], vec![0; layers])
    } else {
        let vocabulary = suspect.vocabulary()?;
        let rows = WordRows::read(suspect, &words.iter().filter_map(|word| vocabulary.id(word)).collect_vec())?;
        let (prepared, done) = (Prepared::new(&sources, words.len(), search)?, AtomicUsize::new(0));
        let each = (0..layers).into_par_iter().with_max_len(1).map(|layer| {
            let responses = rows.mlp(suspect, layer)?.all()?;
            let mut distinct = Responses::empty(words.len());
            distinct.add_distinct(&responses, SAMPLED_NEURONS);
            let counts = prepared.count(&sources, &responses, progress)?;
            progress.step(done.fetch_add(1, Relaxed) + 1, layers)?;
            Ok((counts, distinct.count()))
        });
        each.collect::<Result<Vec<_>>>()?.into_iter().unzip()
    };
    let mut first = 0;
    let evidence = references.iter().map(|reference| {
        let own = first..first + reference.outline().layers;
        first = own.end;
        let pairs = counts.iter().map(|row| row[own.clone()].to_vec()).collect_vec();
        let neurons = (0..own.len()).map(|layer| reference.neurons(layer)).try_collect()?;
        let neuron_match = NeuronMatch::new(&pairs, words.iter().map(|&word| word.clone()).collect(), neurons);
        Ok(Evidence { neuron_match, suspect_neurons: distinct.clone() })
    });
    evidence.collect()
}
