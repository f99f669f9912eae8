//! Reads the residual stream at chosen tokens and depths.

use std::ops::Range;

use itertools::Itertools;

use super::{Batch, Model, Pass};
use crate::domain::{Progress, Result, Rows, simd};

/// A place in the residual stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site {
    Embedding,
    /// After this block.
    Block(usize),
}

impl Site {
    /// Where this many blocks have run.
    pub fn at_depth(depth: usize) -> Self {
        depth.checked_sub(1).map_or(Self::Embedding, Self::Block)
    }

    pub fn depth(self) -> usize {
        match self {
            Self::Embedding => 0,
            Self::Block(layer) => layer + 1,
        }
    }
}

/// A sequence, and the runs of its tokens whose mean states are wanted.
pub struct Spanned {
    pub tokens: Vec<u32>,
    pub spans: Vec<Range<usize>>,
}

impl Model {
    /// Shows `visit` the index of the site, the index of the span among all sequences' spans, and its
    /// mean state: with `normed`, of the tokens' states after the final norm. It stops at the deepest site.
    pub fn visit_spans(
        &self,
        sequences: &[Spanned],
        sites: &[Site],
        normed: bool,
        progress: &Progress,
        mut visit: impl FnMut(usize, usize, &[f32]),
    ) -> Result<()> {
        let first_spans = sequences
            .iter()
            .scan(0, |next, sequence| Some(std::mem::replace(next, *next + sequence.spans.len())))
            .collect_vec();
        let deepest = sites.iter().map(|site| site.depth()).max().unwrap_or(0);
        let batches = Batch::cut(&sequences.iter().map(|sequence| &sequence.tokens).collect_vec(), self.batch_rows());
        let (total, mut done, mut mean) =
            (batches.iter().map(|(batch, _)| batch.rows()).sum::<usize>(), 0, vec![0.0; self.spec().width]);
        for (batch, members) in &batches {
            let spans = members.iter().flat_map(|(index, rows)| {
                (first_spans[*index]..).zip(sequences[*index].spans.iter().map(|span| &rows[span.clone()]))
            });
            let spans = spans.collect_vec();
            let mut rows = spans.iter().flat_map(|(_, rows)| *rows).copied().collect_vec();
            if rows.is_empty() {
                continue;
            }
            let mut pass = Pass::start(self, batch)?;
            for depth in 0..=deepest {
                progress.step(done * (deepest + 1) + depth * batch.rows(), total * (deepest + 1))?;
                if depth > 0 && depth == deepest && rows.len() < batch.rows() {
                    pass.advance_only(&rows, progress)?;
                    rows = (0..rows.len()).collect();
                } else if depth > 0 {
                    pass.advance(progress)?;
                }
                for site in sites.iter().positions(|site| site.depth() == depth) {
                    let states = if normed { pass.read_normed(&rows)? } else { pass.read(&rows)? };
                    let mut states = states.iter();
                    for (span, rows) in &spans {
                        mean.fill(0.0);
                        states
                            .by_ref()
                            .take(rows.len())
                            .for_each(|state| simd::add_scaled(&mut mean, (rows.len() as f32).recip(), state));
                        visit(site, *span, &mean);
                    }
                }
            }
            done += batch.rows();
        }
        Ok(())
    }

    /// For each site, a row a span.
    pub fn pool(&self, sequences: &[Spanned], sites: &[Site], normed: bool, progress: &Progress) -> Result<Vec<Rows>> {
        let spans = sequences.iter().map(|sequence| sequence.spans.len()).sum();
        let mut pooled = vec![Rows::zeros(spans, self.spec().width); sites.len()];
        self.visit_spans(sequences, sites, normed, progress, |site, span, state| {
            pooled[site].row_mut(span).copy_from_slice(state)
        })?;
        Ok(pooled)
    }
}
