//! The looks at a suspect: what stands for the words in each, and which references get it.

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    Fingerprint, LiveResponses,
    calibration::NARROW,
    evidence::{Evidence, Look},
    live,
    neuron_match::SAMPLED_NEURONS,
    responses::WordRows,
    search::{Screen, Searched, Side, search},
};
use crate::{
    checkpoint::{Checkpoint, Role, Vocabulary},
    domain::{Depth, Progress, Result},
    engine::{Compute, States},
};

/// How many words a match uses.
const WORDS: usize = 256;

/// Below this many, correlations are too coarse to mean anything.
const FEWEST_WORDS: usize = 32;

/// A quick job shares this many neurons among all reference layers, with at least 1 to a layer.
const SCREEN_NEURONS: usize = 1024;

/// The most neurons with which a screen tries a layer pair. Second looks always use as many.
const FULL_SCREEN: usize = 8;

/// A search of fewer multiplications than this is not worth screening.
const CHEAP_SEARCH: usize = 4_000_000_000;

/// References searched in one reading of the suspect at `full`, which holds all their samples.
const FULL_COHORT: usize = 32;

/// How the layer pairs were searched.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Search {
    /// Layer pairs were first tried with this many of their 64 neurons, and counted in full if any
    /// agreed. Null if every pair was counted in full. The `graft`, `head` and `live` looks always screen with 8.
    pub screened_with: Option<usize>,
}

/// References that share enough words with the suspect and each other to use one set of its responses.
struct Cohort<'a> {
    members: Vec<usize>,
    words: Vec<&'a String>,
}

fn cohorts<'a>(
    vocabulary: &Vocabulary,
    references: impl Iterator<Item = (usize, &'a Fingerprint)>,
    limit: usize,
) -> Vec<Cohort<'a>> {
    let mut cohorts: Vec<Cohort<'a>> = Vec::new();
    'next: for (index, reference) in references {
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

impl Cohort<'_> {
    fn ids(&self, vocabulary: &Vocabulary) -> Vec<usize> {
        self.words.iter().filter_map(|word| vocabulary.id(word)).collect()
    }

    fn columns(&self, reference: &Fingerprint) -> Vec<usize> {
        self.words.iter().filter_map(|word| reference.column(word)).collect()
    }
}

/// A suspect, its references, and what has been found on each.
pub struct Inquiry<'a> {
    pub(super) suspect: &'a Checkpoint,
    compute: &'a Compute,
    pub(super) references: &'a [&'a Fingerprint],
    pub(super) evidence: Vec<Evidence>,
    pub(super) search: Search,
}

impl<'a> Inquiry<'a> {
    /// Makes the `embedding` and `pieces` looks.
    pub fn open(
        suspect: &'a Checkpoint,
        references: &'a [&'a Fingerprint],
        depth: Depth,
        compute: &'a Compute,
        progress: &Progress,
    ) -> Result<Self> {
        let (vocabulary, spec) = (suspect.vocabulary()?, &suspect.spec);
        let layers: usize = references.iter().map(|reference| reference.outline().layers).sum();
        let screened = depth == Depth::Quick
            && 2 * layers * SAMPLED_NEURONS * WORDS * spec.layers * suspect.neurons() > CHEAP_SEARCH;
        let screened_with = screened.then(|| (SCREEN_NEURONS / layers).clamp(1, FULL_SCREEN));
        let cohorts = cohorts(
            vocabulary,
            references.iter().copied().enumerate(),
            if screened { usize::MAX } else { FULL_COHORT },
        );
        let mut found = Vec::new();
        for (index, cohort) in cohorts.iter().enumerate() {
            let members = cohort.members.iter().map(|&member| references[member]).collect_vec();
            let side = |reference: &&'a Fingerprint| {
                let (reference, columns) = (*reference, cohort.columns(reference));
                Side {
                    layers: reference.outline().layers,
                    responses: Box::new(move |layer, count| reference.responses(layer, count, &columns)),
                }
            };
            let Searched { grids, usable } = if cohort.words.len() >= FEWEST_WORDS {
                let (rows, sides) =
                    (WordRows::embedding(suspect, &cohort.ids(vocabulary))?, members.iter().map(side).collect_vec());
                search(
                    (spec, compute),
                    |layer| rows.responses(suspect, layer, compute),
                    &sides,
                    screened_with.map(|neurons| Screen { neurons, guessing: true }),
                    &progress.part(index, cohorts.len()),
                )?
            } else {
                let empty = |reference: &&Fingerprint| vec![vec![None; reference.outline().layers]; spec.layers];
                Searched { grids: members.iter().map(empty).collect(), usable: Vec::new() }
            };
            for ((&member, reference), grid) in cohort.members.iter().zip(members).zip(grids) {
                let neurons = (0..reference.outline().layers).map(|layer| reference.neurons(layer)).try_collect()?;
                let (words, narrow) = (
                    cohort.words.iter().map(|&word| word.clone()).collect(),
                    spec.width.min(reference.outline().width) < NARROW,
                );
                found.push((member, Evidence::new(&grid, usable.clone(), words, neurons, narrow)));
            }
        }
        let evidence = found.into_iter().sorted_by_key(|(member, _)| *member).map(|(_, evidence)| evidence).collect();
        Ok(Self { suspect, compute, references, evidence, search: Search { screened_with } })
    }

    /// The references on which a second look could still show more, and whose fingerprints allow one.
    pub fn open_references(&mut self, look: Look) -> Vec<usize> {
        let (able, old): (Vec<_>, Vec<_>) =
            self.evidence.iter().positions(Evidence::is_open).partition(|&index| self.references[index].has_rows());
        for index in old {
            self.evidence[index]
                .skip(look, "its fingerprint is of version 1, and its files are gone; register it again");
        }
        able
    }

    pub fn skip(&mut self, look: Look, reference: usize, reason: impl ToString) {
        self.evidence[reference].skip(look, reason);
    }

    fn look_again(
        &mut self,
        look: Look,
        words_at: impl Fn(usize) -> WordRows + Sync,
        sides: Vec<(usize, Side<'_>)>,
        progress: &Progress,
    ) -> Result<()> {
        let (members, sides): (Vec<_>, Vec<_>) = sides.into_iter().unzip();
        let (suspect, compute) = (self.suspect, self.compute);
        if !members.is_empty() {
            let progress = progress.named(format!("taking the {look} look"));
            let found = search(
                (&suspect.spec, compute),
                |layer| words_at(layer).responses(suspect, layer, compute),
                &sides,
                Some(Screen { neurons: FULL_SCREEN, guessing: false }),
                &progress,
            )?;
            members.into_iter().zip(found.grids).for_each(|(member, grid)| self.evidence[member].add(look, &grid));
        }
        Ok(())
    }

    fn side_from_rows(reference: &'a Fingerprint, words: WordRows) -> Side<'a> {
        let responses = move |layer, count| Ok(reference.rows(layer, count)?.responses(&words));
        Side { layers: reference.outline().layers, responses: Box::new(responses) }
    }

    /// Blocks can be grafted only into a model of the same width.
    pub fn look_for_grafts(&mut self, progress: &Progress) -> Result<()> {
        let ids = self.suspect.vocabulary()?.commonest(4 * WORDS).into_iter().map(|(_, id)| id).collect_vec();
        let ids = ids.iter().copied().step_by(ids.len().div_ceil(WORDS).max(1)).collect_vec();
        if ids.len() < FEWEST_WORDS {
            return Ok(());
        }
        let (words, mut members) = (WordRows::embedding(self.suspect, &ids)?, self.open_references(Look::Graft));
        members.retain(|&index| self.references[index].outline().width == self.suspect.spec.width);
        let sides =
            members.into_iter().map(|index| (index, Self::side_from_rows(self.references[index], words.clone())));
        let sides = sides.collect();
        self.look_again(Look::Graft, |_| words.clone(), sides, progress)
    }

    /// A tied head is the embedding, which has had its look.
    pub fn look_by_head(&mut self, progress: &Progress) -> Result<()> {
        if self.suspect.find(Role::Head, None).is_none() {
            return Ok(());
        }
        let (vocabulary, references) = (self.suspect.vocabulary()?, self.references);
        let members = self.open_references(Look::Head).into_iter().map(|index| (index, references[index]));
        let cohorts = cohorts(vocabulary, members.filter(|(_, reference)| reference.has_head()), usize::MAX);
        for (index, cohort) in cohorts.iter().enumerate().filter(|(_, cohort)| cohort.words.len() >= FEWEST_WORDS) {
            let Some(words) = WordRows::head(self.suspect, &cohort.ids(vocabulary))? else { continue };
            let side = |&member: &usize| {
                let reference = references[member];
                reference
                    .head(&cohort.columns(reference))
                    .map(|theirs| (member, Self::side_from_rows(reference, theirs)))
            };
            self.look_again(
                Look::Head,
                |_| words.clone(),
                cohort.members.iter().map(side).try_collect()?,
                &progress.part(index, cohorts.len()),
            )?;
        }
        Ok(())
    }

    /// `states` are the suspect's on the live text.
    pub fn look_live(
        &mut self,
        states: &States,
        references: &[(usize, LiveResponses)],
        progress: &Progress,
    ) -> Result<()> {
        let sides = references.iter().map(|(index, live)| {
            let responses = Box::new(|layer, count| live.responses(layer, count));
            (*index, Side { layers: self.references[*index].outline().layers, responses })
        });
        let (sides, norm) = (sides.collect(), self.suspect.spec.norm);
        self.look_again(Look::Live, |layer| live::word_rows(states, layer, norm), sides, progress)
    }
}
