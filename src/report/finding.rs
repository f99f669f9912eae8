//! An attribution's findings as sentences, for the terminal and the page alike.

use super::wording::{list, words};
use crate::{
    analysis::attribution::{Attribution, Relation, SAMPLED_NEURONS, Verdict},
    domain::ModelName,
};

/// The verdict in a sentence, with `verb` before a parent. `shown` gives a model's name as the reader knows it.
pub(super) fn headline(
    suspect: &str,
    verb: &str,
    result: &Attribution,
    shown: &impl Fn(&ModelName) -> String,
) -> String {
    match (&result.parent, result.relation) {
        (Some(parent), Some(Relation::Identical)) => format!("{suspect} is the very same files as {}", shown(parent)),
        (Some(_), Some(Relation::Merged)) => {
            // A small share can fit the weights though too few of its neurons are found.
            let is_sure = |model: &ModelName| {
                result.candidates.iter().any(|found| found.model == *model && found.verdict == Verdict::Derived)
            };
            let parents = result.parents.iter().map(|parent| {
                format!(
                    "{}{} ({:.0}%)",
                    if is_sure(&parent.model) { "" } else { "probably " },
                    shown(&parent.model),
                    100.0 * parent.share
                )
            });
            let subtracts = result.parents.iter().any(|parent| parent.share < 0.0);
            format!(
                "{suspect} {} {}",
                if subtracts { "is related by task arithmetic to" } else { "is a merge of" },
                list(parents)
            )
        }
        (Some(parent), relation) => {
            let relation = relation.map(|relation| relation.to_string().replace('_', "-")).unwrap_or_default();
            format!("{suspect} {verb} {} ({relation})", shown(parent))
        }
        (None, Some(Relation::SharedEmbeddings)) => {
            format!("{suspect} has the embedding of {}, but no reference's blocks", shown(&result.candidates[0].model))
        }
        _ if result.verdict == Verdict::NoMatch => format!("{suspect} shares weights with none of the references"),
        _ => format!("The evidence neither ties {suspect} to a reference nor clears it"),
    }
}

/// What the parents and the suspect say of themselves, and how the claims stand.
pub(super) fn declarations(result: &Attribution, shown: &impl Fn(&ModelName) -> String) -> Vec<String> {
    let mut lines = Vec::new();
    let parents = result
        .candidates
        .iter()
        .filter(|candidate| result.parents.iter().any(|parent| parent.model == candidate.model));
    for (name, card) in
        parents.map(|parent| (shown(&parent.model), &parent.card)).chain([("The suspect".into(), &result.suspect.card)])
    {
        lines.extend(card.license.iter().map(|license| format!("{name} declares the licence {license}")));
        lines.extend(
            card.dates.created_at.map(|date| format!("{name} was created on the Hub on {}", date.date_naive())),
        );
    }
    let claims = result.claims.iter().map(|claim| (claim, words(claim.status)));
    lines.extend(claims.map(|(claim, status)| {
        format!(
            "Claimed base {}: {status}; {}",
            claim.base.parse().map_or_else(|_| claim.base.clone(), |name| shown(&name)),
            claim.reason
        )
    }));
    lines
}

pub(super) fn screening(result: &Attribution) -> Option<String> {
    result.search.screened_with.map(|neurons| {
        format!(
            "Quick search: pairs of layers were screened with {neurons} of their {SAMPLED_NEURONS} neurons, and only promising ones \
             were counted. A full search counts them all."
        )
    })
}
