//! What a result does not show, in plain words.

use itertools::Itertools;

use super::{Attribution, Relation, Verdict};
use crate::{checkpoint::Spec, domain::Depth};

/// `old_parent` says that the parent's fingerprint is of version 1.
pub fn of(result: &Attribution, suspect: &Spec, depth: Depth, old_parent: bool) -> Vec<String> {
    let (derived, candidates) = (result.verdict == Verdict::Derived, &result.candidates);
    let highest = result.calibration.highest_unrelated_count;
    let skipped = candidates.iter().filter(|candidate| !candidate.skipped_looks.is_empty()).count();
    let statements = [
        (derived, "A match shows no direction. A base matches its own fine-tune as well as the fine-tune matches the base.".into()),
        (derived, "Siblings from one base, and models trained from one initialisation, look like descent. The parent is only the nearest of the references compared.".into()),
        (derived, format!("The false-match rate is extrapolated: the unrelated pairs that it rests on reach a count of only {highest}.")),
        (result.relation == Some(Relation::Merged), "Shares are those of a weighted sum. A merge that masks or trims weights, or was trained afterwards, may fit none.".into()),
        (result.parents.iter().any(|parent| parent.license.is_some()), "A licence is shown as its model declares it. Whether it was kept is a legal question, which this result does not answer.".into()),
        (!derived, "Only the references named here were compared. The suspect may descend from another model.".into()),
        (!derived, "Only inherited MLP weights are found. Distillation, copied data, attention taken alone and weights that training or noise has changed beyond recognition are not.".into()),
        (!derived && depth == Depth::Quick, "A quick search does not find blocks under a replaced embedding or a scrambled tokenizer. A full one can.".into()),
        (result.relation == Some(Relation::SharedEmbeddings), "An embedding like a reference's is no evidence that any block comes from it.".into()),
        (suspect.recognised, "The suspect's architecture is unknown. Only its embedding and MLPs were read, as recognised by their names.".to_owned()),
        (old_parent, "The parent's fingerprint is of version 1, so the relation rests on the layer map and the packing alone.".into()),
        (result.parents.iter().any(|parent| parent.share < 0.0), "A negative share means task arithmetic, and the weights do not show which model is its result. One of the references may be.".into()),
        (result.relation == Some(Relation::Quantized), "GPTQ, AWQ and their like nudge weights as they round them, which can hide a small fine-tune.".into()),
        (!derived && skipped > 0, format!("A second look could not be taken at {skipped} of the references, so blocks under a replaced embedding or a scrambled tokenizer may have been missed.")),
    ];
    let mut limits = statements.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text).collect_vec();
    let shown =
        |candidate: &&super::Candidate| !derived || result.parents.iter().any(|parent| parent.model == candidate.model);
    let imported = candidates
        .iter()
        .filter(shown)
        .filter(|candidate| candidate.imported_from.is_some())
        .map(|candidate| &candidate.model)
        .take(5)
        .join(", ");
    if !imported.is_empty() {
        limits.push(format!("The fingerprint of {imported} was imported. The result is only as good as its source."));
    }
    limits
}
