//! Prompts' states, cached by model digest and prompt.

use std::collections::HashMap;

use itertools::Itertools;

use super::{Opened, Session};
use crate::{
    domain::{Progress, Result, ensure},
    engine::States,
};

/// A job's states may always take this much, however small the memory budget.
const LEAST_ALLOWANCE: u64 = 1 << 30;

impl Session {
    /// Refuses a job that would hold more states than the memory budget has room for.
    pub fn check_room(&self, states: usize, width: usize) -> Result<()> {
        let bytes = (states * width * size_of::<f32>()) as u64;
        let allowed = self.library.memory_budget.max(LEAST_ALLOWANCE);
        ensure!(
            bytes <= allowed,
            TooLarge,
            "the job's states would take {} MiB, over the memory budget; use fewer prompts or words",
            bytes >> 20
        );
        Ok(())
    }

    /// The prompts' states through the first `layers` blocks. Only those not in the cache are run.
    pub fn states<'a>(
        &self,
        opened: &Opened,
        prompts: impl IntoIterator<Item = &'a str>,
        layers: usize,
        progress: &Progress,
    ) -> Result<States> {
        let (cache, key, width) = (&self.library.states, self.key(opened.digest), opened.checkpoint.spec.width);
        let prompts = prompts.into_iter().unique().collect_vec();
        self.check_room(prompts.len() * (layers + 1), width)?;

        let (mut by_prompt, mut missing) = (HashMap::new(), Vec::new());
        for prompt in prompts {
            match cache.get(&(key, prompt.to_owned())).filter(|states| states.layers() >= layers) {
                Some(states) => drop(by_prompt.insert(prompt.to_owned(), states)),
                None => missing.push(prompt),
            }
        }
        if !missing.is_empty() {
            let model = self.engine(opened)?;
            let captured = model.capture(
                &missing,
                layers,
                &progress.named(format!("running {} prompts through {}", missing.len(), opened.name)),
            )?;
            model.checkpoint().files().check_unchanged()?;
            self.notes().computed_prompts += missing.len();
            for (prompt, states) in missing.into_iter().zip(captured) {
                cache.insert((key, prompt.to_owned()), states.clone());
                by_prompt.insert(prompt.to_owned(), states);
            }
        }
        Ok(States { by_prompt, width, layers })
    }
}
