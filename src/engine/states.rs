//! Captures the last token's residual at every depth.

use std::{collections::HashMap, sync::Arc};

use faer::Mat;
use itertools::Itertools;

use super::{Model, Site, Spanned};
use crate::domain::{Progress, Result, Rows};

/// One prompt's last token, from the embedding down to some layer.
#[derive(Clone)]
pub struct PromptStates(Arc<Rows>);

impl PromptStates {
    pub fn at(&self, site: Site) -> &[f32] {
        self.0.row(site.depth())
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
        let last_token =
            |tokens: Vec<u32>| Spanned { spans: std::iter::once(tokens.len() - 1..tokens.len()).collect(), tokens };
        let sequences: Vec<_> = prompts.iter().map(|prompt| self.encode(prompt).map(last_token)).try_collect()?;
        let sites = (0..=layers).map(Site::at_depth).collect_vec();
        let mut states = vec![Rows::zeros(sites.len(), self.spec().width); prompts.len()];
        self.visit_spans(&sequences, &sites, false, progress, |site, prompt, state| {
            states[prompt].row_mut(site).copy_from_slice(state)
        })?;
        Ok(states.into_iter().map(|rows| PromptStates(Arc::new(rows))).collect())
    }
}
