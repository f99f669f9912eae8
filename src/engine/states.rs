//! Captures the last token's residual at every depth.

use std::{collections::HashMap, sync::Arc};

use faer::Mat;
use itertools::Itertools;

use super::{Batch, Model, Pass};
use crate::{
    checkpoint::Rows,
    domain::{Progress, Result},
};

/// A place in the residual stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site {
    Embedding,
    /// After this block, and before the final norm.
    Block(usize),
}

/// One prompt's last token, from the embedding down to some layer.
#[derive(Clone)]
pub struct PromptStates(Arc<Rows>);

impl PromptStates {
    pub fn at(&self, site: Site) -> &[f32] {
        self.0.row(match site {
            Site::Embedding => 0,
            Site::Block(layer) => layer + 1,
        })
    }

    pub fn layers(&self) -> usize {
        self.0.count() - 1
    }

    pub fn bytes(&self) -> usize {
        size_of_val(self.0.values())
    }
}

/// The states of many prompts in one model.
pub struct States {
    pub by_prompt: HashMap<String, PromptStates>,
    pub width: usize,
    pub layers: usize,
}

impl States {
    /// A row a prompt. Every prompt must be among those captured.
    pub fn matrix(&self, prompts: impl IntoIterator<Item = impl AsRef<str>>, site: Site) -> Mat<f64> {
        let rows = prompts.into_iter().map(|prompt| self.by_prompt[prompt.as_ref()].at(site)).collect_vec();
        Mat::from_fn(rows.len(), self.width, |row, column| rows[row][column].into())
    }

    /// Each prompt's state less that of `origin`.
    pub fn shifts(&self, origin: &str, prompts: impl IntoIterator<Item = impl AsRef<str>>, site: Site) -> Mat<f64> {
        let (states, origin) = (self.matrix(prompts, site), self.by_prompt[origin].at(site));
        Mat::from_fn(states.nrows(), self.width, |row, column| states[(row, column)] - f64::from(origin[column]))
    }
}

impl Model {
    /// Runs the prompts through the first `layers` blocks.
    pub fn capture(&self, prompts: &[&str], layers: usize, progress: &Progress) -> Result<Vec<PromptStates>> {
        let sequences: Vec<_> = prompts.iter().map(|prompt| self.encode(prompt)).try_collect()?;
        let mut states = vec![Rows::zeros(layers + 1, self.spec().width); prompts.len()];
        let batches = Batch::cut(&sequences, self.batch_rows());
        for (index, (batch, members)) in batches.iter().enumerate() {
            let progress = progress.part(index, batches.len());
            let last_rows = members.iter().filter_map(|(_, rows)| rows.last().copied()).collect_vec();
            let mut pass = Pass::start(self, batch)?;
            for depth in 0..=layers {
                if depth > 0 {
                    pass.advance(&progress)?;
                }
                for ((prompt, _), state) in members.iter().zip(pass.read(&last_rows)?.iter()) {
                    states[*prompt].row_mut(depth).copy_from_slice(state);
                }
                progress.step(depth, layers)?;
            }
        }
        Ok(states.into_iter().map(|rows| PromptStates(Arc::new(rows))).collect())
    }
}
