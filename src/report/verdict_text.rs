//! An attribution as plain text, for a terminal.

use itertools::Itertools;

use crate::{
    analysis::attribution::{Attribution, Candidate, Relation, Verdict},
    domain::ModelName,
};

/// Layers shown on one line of a layer map.
const LAYERS_A_LINE: usize = 24;

/// `shown` gives a model's name as the reader knows it.
pub fn verdict_text(suspect: &str, result: &Attribution, shown: impl Fn(&ModelName) -> String) -> String {
    let mut lines = vec![match (&result.parent, result.verdict) {
        (Some(parent), _) if result.relation == Some(Relation::Identical) => {
            format!("DERIVED: {suspect} is the very same files as {}", shown(parent))
        }
        (Some(_), _) if result.relation == Some(Relation::Merged) => {
            let parents =
                result.parents.iter().map(|parent| format!("{} ({:.0}%)", shown(&parent.model), 100.0 * parent.share));
            format!("DERIVED: {suspect} is a merge of {}", parents.format(" and "))
        }
        (Some(parent), _) => {
            let relation = result.relation.map(|relation| relation.to_string().replace('_', "-")).unwrap_or_default();
            format!("DERIVED: {suspect} descends from {} ({relation})", shown(parent))
        }
        (None, _) if result.relation == Some(Relation::SharedEmbeddings) => {
            format!(
                "NO MATCH: {suspect} has the embedding of {}, but no reference's blocks",
                shown(&result.candidates[0].model)
            )
        }
        (None, Verdict::NoMatch) => format!("NO MATCH: {suspect} shares weights with none of the references"),
        (None, _) => format!("INCONCLUSIVE: the evidence neither ties {suspect} to a reference nor clears it"),
    }];
    lines.extend(findings(result, &shown));
    let width = result.candidates.iter().map(|candidate| shown(&candidate.model).chars().count()).fold(9, usize::max);
    let row = |cells: [&str; 6]| {
        let [model, verdict, best, score, similarity, votes] = cells;
        format!("{model:<width$}  {verdict:<12}  {best:>9}  {score:>5}  {similarity:>9}  {votes:>5}")
    };
    lines.extend([String::new(), row(["Reference", "Verdict", "Best pair", "Score", "Signature", "Votes"])]);
    for candidate in &result.candidates {
        let absent = || ("-".to_owned(), "-".to_owned());
        let (best, score) = candidate
            .neuron_match
            .as_ref()
            .map_or_else(absent, |found| (format!("{} of 64", found.best_pair), format!("{:.2}", found.score)));
        let votes = candidate.signature.as_ref().map(|signature| &signature.votes);
        let (similarity, votes) = votes.map_or_else(absent, |votes| {
            (format!("{:.2}", votes.similarity), format!("{:.0}%", 100.0 * votes.vote_share))
        });
        lines.push(row([&shown(&candidate.model), &candidate.verdict.to_string(), &best, &score, &similarity, &votes]));
    }
    for candidate in &result.candidates {
        let name = shown(&candidate.model);
        lines.extend(candidate.reason.iter().map(|reason| format!("\n{name} is inconclusive: {reason}.")));
        lines.extend(candidate.signature_error.iter().map(|error| format!("\n{name} has no signature: {error}.")));
    }
    if let Some(parent) = result.candidates.first().filter(|_| result.parent.is_some()) {
        lines.extend(layer_map(parent));
    }
    lines.push("\nLimits".into());
    lines.extend(result.limits.iter().map(|limit| format!("  {limit}")));
    if let Some(neurons) = result.search.screened_with {
        lines.push(format!("\nQuick search: each layer pair was first tried with {neurons} of its 64 neurons. --depth full counts them all."));
    }
    // Names and reasons can quote a hostile checkpoint, whose escape codes must not reach a terminal.
    lines.join("\n").replace(|c: char| c.is_control() && c != '\n', "?")
}

/// What goes with the verdict: how sure it is, the parents' own facts, and the claims.
fn findings(result: &Attribution, shown: &impl Fn(&ModelName) -> String) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(rate) = result.false_match_rate.filter(|_| result.verdict != Verdict::NoMatch) {
        lines.push(format!(
            "False-match rate: {rate:.0e} by extrapolation, over the {} counts of this search",
            result.calibration.counts_searched
        ));
    }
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
    let claims = result.claims.iter().map(|claim| (claim, claim.status.to_string().replace('_', " ")));
    lines.extend(claims.map(|(claim, status)| {
        format!(
            "Claimed base {}: {status}; {}",
            claim.base.parse().map_or_else(|_| claim.base.clone(), |name| shown(&name)),
            claim.reason
        )
    }));
    lines
}

fn layer_map(parent: &Candidate) -> Vec<String> {
    let Some(found) = &parent.neuron_match else { return Vec::new() };
    let columns = found.layer_map.iter().zip(&found.layer_counts).enumerate();
    let columns = columns
        .map(|(layer, (source, count))| {
            [layer.to_string(), source.map_or("-".into(), |source| source.to_string()), count.to_string()]
        })
        .collect_vec();
    let mut lines = Vec::new();
    for part in columns.chunks(LAYERS_A_LINE) {
        lines.push(if lines.is_empty() { format!("\nLayer map, by the {} look", found.look) } else { String::new() });
        for (row, title) in ["suspect layer", "parent layer", "neurons agreeing"].iter().enumerate() {
            lines.push(format!("  {title:<16}{}", part.iter().map(|column| format!("{:>4}", column[row])).join("")));
        }
    }
    lines
}
