//! How a suspect differs from its parent.

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Member, Tracer};
use crate::{
    analysis::attribution::patches::{self, Difference, cosine},
    checkpoint::Outline,
    domain::Result,
};

/// Packings that rescale or nudge weights as they round them, so that their order does not last.
const CALIBRATED: [&str; 5] = ["gptq", "awq", "compressed-tensors", "fp8", "mlx"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Relation {
    /// The same files.
    Identical,
    /// The same weights in other files.
    Repackaged,
    /// The same weights, rounded.
    Quantized,
    /// The same shape, with weights changed in place.
    FineTuned,
    /// Layers or neurons were dropped, added or moved, or the residual stream was rotated.
    Restructured,
    /// A weighted sum of several references, or layers taken from several.
    Merged,
    /// Only the embedding comes from a reference. The verdict is `no_match`.
    SharedEmbeddings,
    Unrelated,
}

impl Tracer<'_> {
    pub(super) fn relation(&self, parent: &Member<'_>) -> Result<Relation> {
        let (reference, layers) = (parent.fingerprint, self.outline.layers);
        if reference.model() == self.digest {
            return Ok(Relation::Identical);
        }
        if !self.has_shape_of(reference) {
            return Ok(Relation::Restructured);
        }
        if !reference.has_rows() {
            // A fingerprint of version 1 has no patches, so only the layer map and the packing are left to go by.
            let in_step = parent.mapped().filter(|(layer, source)| layer == source).count() == layers;
            return Ok(match (in_step, self.outline.precision.is_quantized()) {
                (false, _) => Relation::Restructured,
                (true, true) => Relation::Quantized,
                (true, false) => Relation::FineTuned,
            });
        }
        let theirs = (0..=layers).map(|layer| reference.patches(layer)).collect::<Result<Vec<_>>>()?;
        if !self.patches.iter().zip(&theirs).take(layers).all(|(ours, theirs)| patches::in_place(ours, theirs)) {
            return Ok(Relation::Restructured);
        }
        let pairs = self
            .patches
            .iter()
            .zip(&theirs)
            .map(|(ours, theirs)| patches::paired(ours, theirs).unwrap_or_default())
            .collect_vec();
        let difference = patches::difference(&pairs.concat());
        // A cast between float types moves a value by less than its last bit in bf16.
        let is_cast =
            || pairs.iter().flatten().all(|(ours, theirs)| cosine(ours.values(), theirs.values()) > 1.0 - 1e-5);
        let (ours, theirs) = (&self.outline, reference.outline());
        // Values that were rounded to f16 first do not all round to the same bf16, so their checksums differ.
        let only_cast = difference == Difference::Rounding
            && ours.precision != theirs.precision
            && !ours.precision.is_quantized()
            && !theirs.precision.is_quantized();
        if is_cast() && (only_cast || reference.holds_the_weights_of(self.suspect, self.progress)?) {
            return Ok(Relation::Repackaged);
        }
        let is_calibrated =
            |outline: &Outline| outline.precision.is_quantized() && CALIBRATED.contains(&outline.format.as_str());
        let repacked = (is_calibrated(ours) || is_calibrated(theirs))
            && (&ours.format, ours.precision) != (&theirs.format, theirs.precision)
            && ![ours, theirs].iter().any(|outline| outline.format.ends_with("+lora"));
        Ok(match difference {
            Difference::Pruning => Relation::Restructured,
            Difference::Rounding => Relation::Quantized,
            // Such packers leave the embedding alone, or only round it, and training does not.
            Difference::Other if repacked && patches::difference(&pairs[layers]) != Difference::Other => {
                Relation::Quantized
            }
            Difference::None | Difference::Other => Relation::FineTuned,
        })
    }
}
