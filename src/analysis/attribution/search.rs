//! Runs the neuron match over every layer of a suspect and of some references.

use std::{
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use itertools::Itertools;
use rayon::prelude::*;

use super::{
    neuron_match::{ABOVE_CHANCE, DERIVED, PairCount, SAMPLED_NEURONS, SuspectLayer},
    responses::Responses,
};
use crate::{
    checkpoint::Spec,
    domain::{Progress, Result},
    engine::Compute,
};

/// This many whole neurons in one layer pair may be a part of a layer that was dealt out over several.
pub const A_PART: usize = 4;

/// A reference, as the responses of a layer's first few sampled neurons.
pub struct Side<'a> {
    pub layers: usize,
    pub responses: Box<dyn Fn(usize, usize) -> Result<Responses> + Send + Sync + 'a>,
}

/// A row a suspect layer and a column a reference layer. `None` where the screen found nothing to follow up.
pub type Grid = Vec<Vec<Option<PairCount>>>;

pub struct Searched {
    /// One for each reference.
    pub grids: Vec<Grid>,
    /// For each suspect layer, its distinct usable neurons, counted up to 64.
    pub usable: Vec<usize>,
}

/// One layer of one reference.
struct Source<'a>(&'a Side<'a>, usize);

impl Source<'_> {
    fn responses(&self, count: usize) -> Result<Responses> {
        (self.0.responses)(self.1, count)
    }
}

enum Prepared {
    Whole(Vec<Responses>),
    /// A few neurons of every source in one matrix, and the source of each row.
    Screen(Responses, Vec<usize>),
}

impl Prepared {
    fn new(sources: &[Source<'_>], screened_with: Option<usize>) -> Result<Self> {
        let count = screened_with.unwrap_or(SAMPLED_NEURONS);
        let samples = sources.par_iter().map(|source| source.responses(count)).collect::<Result<Vec<_>>>()?;
        let (Some(first), Some(_)) = (samples.first(), screened_with) else { return Ok(Self::Whole(samples)) };
        let (mut stacked, mut owners) = (Responses::empty(first.input.width()), Vec::new());
        for (source, sample) in samples.iter().enumerate() {
            (0..sample.count()).for_each(|row| stacked.push(sample, row));
            owners.resize(stacked.count(), source);
        }
        Ok(Self::Screen(stacked, owners))
    }

    /// One suspect layer against every source. Each of `guesses` is a source that is counted first,
    /// with its reference's other sources, which need no screen if it is clearly the layer's origin.
    fn count(
        &self,
        sources: &[Source<'_>],
        layer: &SuspectLayer<'_>,
        guesses: impl Iterator<Item = (usize, Range<usize>)>,
        progress: &Progress,
    ) -> Result<Vec<Option<PairCount>>> {
        let count = |sample: &Responses| progress.check().and_then(|()| layer.count(sample));
        let (stacked, owners) = match self {
            Self::Whole(samples) => return samples.iter().map(|sample| count(sample).map(Some)).collect(),
            Self::Screen(stacked, owners) => (stacked, owners),
        };
        let (mut counts, mut rows) = (vec![None; sources.len()], (0..owners.len()).collect_vec());
        for (source, own) in guesses {
            let pair = count(&sources[source].responses(SAMPLED_NEURONS)?)?;
            if pair.agreeing.count >= 2 * DERIVED {
                counts[source] = Some(pair);
                rows.retain(|&row| !own.contains(&owners[row]));
            }
        }
        let fewer = (rows.len() < owners.len()).then(|| stacked.select(&rows));
        for source in layer.screen(fewer.as_ref().unwrap_or(stacked))?.into_iter().map(|row| owners[rows[row]]).dedup()
        {
            counts[source] = Some(count(&sources[source].responses(SAMPLED_NEURONS)?)?);
        }
        Ok(counts)
    }
}

/// How a layer pair is tried before it is counted in full.
#[derive(Clone, Copy)]
pub struct Screen {
    pub neurons: usize,
    /// Whether a match is likely enough to try first the reference's layer of the same number.
    pub guessing: bool,
}

/// `responses` gives those of all of a suspect layer's neurons.
pub fn search(
    (suspect, compute): (&Spec, &Compute),
    responses: impl Fn(usize) -> Result<Responses> + Sync,
    references: &[Side<'_>],
    screen: Option<Screen>,
    progress: &Progress,
) -> Result<Searched> {
    let (mut sources, mut ranges) = (Vec::new(), Vec::new());
    for reference in references {
        ranges.push(sources.len()..sources.len() + reference.layers);
        sources.extend((0..reference.layers).map(|layer| Source(reference, layer)));
    }
    // A guess is worth making only where it costs much less than the screen that it may save.
    let guessed = ranges
        .iter()
        .filter(|own| screen.is_some_and(|screen| screen.guessing && own.len() * screen.neurons > 2 * SAMPLED_NEURONS));
    let (prepared, done) = (Prepared::new(&sources, screen.map(|screen| screen.neurons))?, AtomicUsize::new(0));
    let layers = (0..suspect.layers).into_par_iter().with_max_len(1).map(|layer| {
        let responses = responses(layer)?;
        let mut distinct = Responses::empty(responses.input.width());
        distinct.add_distinct(&responses, SAMPLED_NEURONS);
        let guesses =
            guessed.clone().filter(|own| own.len() == suspect.layers).map(|own| (own.start + layer, own.clone()));
        let counts =
            prepared.count(&sources, &SuspectLayer::new(&responses, suspect.width, compute)?, guesses, progress)?;
        progress.step(done.fetch_add(1, Relaxed) + 1, suspect.layers).map(|()| (counts, distinct.count()))
    });
    let (mut layers, usable): (Vec<_>, _) = layers.collect::<Result<Vec<_>>>()?.into_iter().unzip();
    complete_layer_maps(&mut layers, &sources, &ranges, (suspect, compute), responses, progress)?;
    let grids = ranges.into_iter().map(|own| layers.iter().map(|counts| counts[own.clone()].to_vec()).collect());
    Ok(Searched { grids: grids.collect(), usable })
}

/// The screen can miss a layer that has lost neurons. So once a reference matches anywhere, each
/// suspect layer that it has not matched is counted against it in full.
fn complete_layer_maps(
    layers: &mut Grid,
    sources: &[Source<'_>],
    references: &[Range<usize>],
    (suspect, compute): (&Spec, &Compute),
    responses: impl Fn(usize) -> Result<Responses> + Sync,
    progress: &Progress,
) -> Result<()> {
    let matches = |counts: &[Option<PairCount>], own: &Range<usize>| {
        counts[own.clone()]
            .iter()
            .flatten()
            .any(|pair| pair.agreeing.count >= ABOVE_CHANCE || pair.whole.count >= A_PART)
    };
    let matching = references.iter().filter(|own| layers.iter().any(|counts| matches(counts, own))).collect_vec();
    layers.par_iter_mut().enumerate().try_for_each(|(layer, counts)| {
        let unmatched = matching.iter().filter(|own| !matches(counts, own)).flat_map(|&own| own.clone());
        let missing = unmatched.filter(|&source| counts[source].is_none()).collect_vec();
        if !missing.is_empty() {
            let responses = responses(layer)?;
            let layer = SuspectLayer::new(&responses, suspect.width, compute)?;
            for source in missing {
                progress.check()?;
                counts[source] = Some(layer.count(&sources[source].responses(SAMPLED_NEURONS)?)?);
            }
        }
        Ok(())
    })
}
