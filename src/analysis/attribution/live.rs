//! Live states in place of embedding rows: what reaches each layer at the words of one text.
//!
//! They need no shared vocabulary and no embedding that the body still understands.

use std::sync::LazyLock;

use bytes::Bytes;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{
    Fingerprint,
    neuron_match::SAMPLED_NEURONS,
    responses::{Responses, WordRows},
};
use crate::{
    analysis::bundle::{Bundle, BundleWriter},
    checkpoint::NormKind,
    domain::{Result, Rows, ensure},
    engine::{Site, States},
};

/// Raised if the text changes too.
pub const LIVE_VERSION: u32 = 1;

const WORDS: usize = 256;

/// The built-in passages, cut after each of their distinct words. A batch computes their shared starts once.
pub static LIVE_PROMPTS: LazyLock<Vec<&str>> = LazyLock::new(|| {
    let cuts = include_str!("../../../assets/passages.txt").lines().flat_map(|passage| {
        let ends = passage.match_indices([' ', ',', '.']).map(|(end, _)| &passage[..end]);
        ends.filter_map(|start| Some((start, start.rsplit_once(' ')?.1)))
    });
    let words =
        cuts.filter(|(_, word)| word.bytes().all(|byte| byte.is_ascii_alphabetic())).unique_by(|(_, word)| *word);
    words.map(|(start, _)| start).take(WORDS).collect()
});

/// A row a word, of unit length.
pub(super) fn word_rows(states: &States, layer: usize, norm: NormKind) -> WordRows {
    let rows = LIVE_PROMPTS.iter().map(|prompt| states.by_prompt[*prompt].at(Site::at_depth(layer)));
    WordRows::new(Rows::stack(rows, states.width), norm).of_unit_length()
}

#[derive(Serialize, Deserialize)]
struct Description {
    version: u32,
}

/// The responses of a reference's sampled neurons to its own live states.
pub struct LiveResponses(Bundle<Description>);

impl LiveResponses {
    pub fn compute(reference: &Fingerprint, states: &States, norm: NormKind) -> Result<Vec<u8>> {
        let mut file = BundleWriter::default();
        for layer in 0..states.layers {
            let responses = reference.rows(layer, SAMPLED_NEURONS)?.responses(&word_rows(states, layer, norm));
            file.half_matrix(format!("{layer}.input"), &responses.input);
            file.half_matrix(format!("{layer}.output"), &responses.output);
        }
        file.finish(&Description { version: LIVE_VERSION })
    }

    /// The file may have been imported, so it is checked against the reference.
    pub fn read(bytes: Bytes, reference: &Fingerprint) -> Result<Self> {
        let file = Bundle::<Description>::read(bytes)?;
        let fits = |layer| {
            let [input, output] = ["input", "output"].map(|side| file.shape(&format!("{layer}.{side}")));
            input == output && matches!(input, Some(&[0..=SAMPLED_NEURONS, WORDS]))
        };
        ensure!((0..reference.outline().layers).all(fits), BadUpload, "the live responses do not fit the fingerprint");
        Ok(Self(file))
    }

    pub(super) fn responses(&self, layer: usize, count: usize) -> Result<Responses> {
        let side = |side: &str| self.0.first_rows(&format!("{layer}.{side}"), count);
        Ok(Responses::new(side("input")?, side("output")?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_live_text_is_the_one_that_stored_responses_were_made_on() {
        assert_eq!((LIVE_PROMPTS.len(), LIVE_PROMPTS[1]), (WORDS, "When water freezes"));
        assert_eq!(&crate::domain::Digest::of(LIVE_PROMPTS.concat()).hex()[..12], "4f0170426e98");
    }
}
