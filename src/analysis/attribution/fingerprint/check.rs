//! Checks a fingerprint that was made elsewhere, so that no later use of it can go out of bounds.

use itertools::Itertools;

use super::{Fingerprint, compute::STORED_WORDS};
use crate::{
    analysis::attribution::{attention_sketch, neuron_match::SAMPLED_NEURONS},
    domain::{Result, ensure},
};

impl Fingerprint {
    pub fn check(&self) -> Result<()> {
        let (outline, words, common) = (self.outline(), self.words(), self.common_words());
        let (layers, width, patches) = (outline.layers, outline.width, &self.file.description.patches);
        ensure!(
            (1..=1024).contains(&layers)
                && (1..=STORED_WORDS).contains(&words.len())
                && (1..=1 << 16).contains(&width)
                && words.iter().all_unique()
                && common.iter().all_unique()
                && words.iter().chain(common).all(|word| word.len() <= 256)
                && patches.len() <= layers + 1,
            BadUpload,
            "the fingerprint's outline or words are impossible"
        );
        let mut expected = vec![
            ("alignment.embeddings".to_owned(), vec![common.len(), width], true),
            ("head.rows".into(), vec![words.len(), width], false),
        ];
        for layer in 0..layers {
            let sampled = self.neurons(layer)?.len().min(SAMPLED_NEURONS);
            expected.push((format!("neurons.{layer}.index"), vec![sampled], true));
            for (side, columns, needed) in [
                ("input", words.len(), true),
                ("output", words.len(), true),
                ("reads", width, self.has_rows()),
                ("writes", width, self.has_rows()),
            ] {
                expected.push((format!("neurons.{layer}.{side}"), vec![sampled, columns], needed));
            }
            expected.push((format!("attention.{layer}"), vec![2 * attention_sketch::WORDS.pow(2)], false));
        }
        for (name, shape, needed) in expected {
            let found = self.file.shape(&name);
            ensure!(
                found.map_or(!needed, |found| found == shape),
                BadUpload,
                "the fingerprint's tensor {name} is missing or has the wrong shape"
            );
        }
        (0..patches.len()).try_for_each(|layer| self.patches(layer).map(drop))?;
        self.file.check_finite()
    }
}
