//! What patches do to the next-token distribution. Logits stay on the device, and only these figures come back.

use itertools::Itertools;

use super::{Pass, RowId, device_divergence, divergence, runs_within};
use crate::domain::{Progress, Result, ensure};

/// How many of the most changed tokens are kept.
pub(super) const TOP_TOKENS: usize = 5;
/// A smaller change of a probability is rounding.
pub(super) const LEAST_CHANGE: f32 = 1e-7;

/// An unpatched row, and patched copies of it.
pub struct Patched {
    pub base: RowId,
    pub copies: Vec<RowId>,
}

/// Which single tokens are reported.
#[derive(Clone, Copy)]
pub enum Watch<'a> {
    MostChanged,
    Tokens(&'a [usize]),
}

impl<'a> Watch<'a> {
    pub(super) fn tokens(self) -> &'a [usize] {
        if let Self::Tokens(tokens) = self { tokens } else { &[] }
    }
}

pub struct Change {
    /// `KL(base ‖ patched)`.
    pub kl: f64,
    /// The mean squared change of the raw logits.
    pub mse: f64,
    /// The change of each watched token's log-probability.
    pub log_ratios: Vec<f32>,
}

pub struct Effects {
    /// One for each copy.
    pub changes: Vec<Change>,
    /// Of each watched token.
    pub base_log_p: Vec<f32>,
    /// Tokens with their probability before and, averaged over the copies, after. Most changed first.
    pub most_changed: Vec<(usize, f32, f32)>,
}

/// Sets that go through the head together: first their distinct bases, then all their copies.
pub(super) struct Part {
    pub rows: Vec<RowId>,
    pub bases: usize,
    /// Each set's base and copies, as places in `rows`.
    pub sets: Vec<(usize, std::ops::Range<usize>)>,
}

impl Part {
    fn new(all: &[Patched]) -> Self {
        let mut rows = all.iter().map(|set| set.base).dedup().collect_vec();
        let (bases, mut sets) = (rows.len(), Vec::new());
        for (base, sharing) in all.chunk_by(|a, b| a.base == b.base).enumerate() {
            for set in sharing {
                sets.push((base, rows.len()..rows.len() + set.copies.len()));
                rows.extend(&set.copies);
            }
        }
        Self { rows, bases, sets }
    }
}

impl Pass<'_> {
    /// After the last block, shows `visit` the index of each set and its effects, in order.
    pub fn effects(
        &self,
        sets: &[Patched],
        watch: Watch<'_>,
        progress: &Progress,
        mut visit: impl FnMut(usize, Effects),
    ) -> Result<()> {
        let (model, mut logits, mut done) = (self.model, Vec::new(), 0);
        let (head, vocabulary) = (model.head()?, model.checkpoint().head()?.weight.rows());
        ensure!(
            watch.tokens().iter().all(|&token| token < vocabulary),
            BadCheckpoint,
            "the tokenizer gives ids for which the output head has no row"
        );
        // A part's logits, and on a GPU a few more matrices of their size, fit the budget for a batch.
        for part in runs_within(sets, |set| set.copies.len(), model.compute.batch_bytes / (16 * vocabulary)) {
            progress.step(done, sets.len())?;
            let part = Part::new(part);
            let found = if model.compute.fused {
                model.apply_head(&head, self.read_normed(&part.rows)?, &mut logits)?;
                divergence::effects(&logits, &part, watch)
            } else {
                device_divergence::effects(model, &head, &self.normed(&part.rows)?, &part, watch)?
            };
            for effects in found {
                ensure!(
                    effects.changes.iter().all(|change| change.kl.is_finite() && change.mse.is_finite()),
                    NumericalFailure,
                    "a patch made the logits overflow; use a smaller alpha"
                );
                visit(done, effects);
                done += 1;
            }
        }
        Ok(())
    }
}
