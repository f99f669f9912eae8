//! An attribution as plain text, for a terminal.

use itertools::Itertools;

use super::{
    finding::{declarations, headline, screening},
    wording::words,
};
use crate::{
    analysis::attribution::{Attribution, Candidate, SAMPLED_NEURONS, Verdict},
    domain::ModelName,
};

/// Layers shown on one line of a layer map.
const LAYERS_A_LINE: usize = 24;

pub fn verdict_text(suspect: &str, result: &Attribution, shown: impl Fn(&ModelName) -> String) -> String {
    let mut lines = vec![format!(
        "{}: {}",
        words(result.verdict).to_uppercase(),
        headline(suspect, "descends from", result, &shown)
    )];
    if let Some(rate) = result.false_match_rate.filter(|_| result.verdict != Verdict::NoMatch) {
        lines.push(format!(
            "False-match rate: {rate:.0e} by extrapolation, over the {} counts of this search",
            result.calibration.counts_searched
        ));
    }
    lines.extend(declarations(result, &shown));
    let width = result.candidates.iter().map(|candidate| shown(&candidate.model).chars().count()).fold(9, usize::max);
    let row = |cells: [&str; 6]| {
        let [model, verdict, best, score, similarity, votes] = cells;
        format!("{model:<width$}  {verdict:<12}  {best:>9}  {score:>5}  {similarity:>9}  {votes:>5}")
    };
    lines.extend([String::new(), row(["Reference", "Verdict", "Best pair", "Score", "Signature", "Votes"])]);
    for candidate in &result.candidates {
        let absent = || ("-".to_owned(), "-".to_owned());
        let (best, score) = candidate.neuron_match.as_ref().map_or_else(absent, |found| {
            (format!("{} of {SAMPLED_NEURONS}", candidate.best_count()), format!("{:.2}", found.score))
        });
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
    lines.extend(screening(result).map(|sentence| format!("\n{sentence}")));
    // Names and reasons can quote a hostile checkpoint, whose escape codes must not reach a terminal.
    lines.join("\n").replace(|c: char| c.is_control() && c != '\n', "?")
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
