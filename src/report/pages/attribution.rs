//! An attribution's page, for a reader who has to act on it.

use itertools::Itertools;

use super::Subject;
use crate::{
    analysis::attribution::{ABOVE_CHANCE, Attribution, Candidate, DERIVED, Relation, SAMPLED_NEURONS, Verdict},
    domain::ModelName,
    report::{
        Document,
        finding::{declarations, headline, screening},
        plot::{Axis, GREY, Plot, Style},
        wording::{ABSENT, count, figure, percent, several, words},
    },
};

/// Candidates in a plot. They come nearest first.
const PLOTTED: usize = 20;
const MAX_CELLS: usize = 128 * 128;
const HEAT_MAPS: usize = 4;

fn meaning(relation: Relation) -> &'static str {
    match relation {
        Relation::Identical => "The files are the same, byte for byte.",
        Relation::Repackaged => "The weights are the same, saved in other files.",
        Relation::Quantized => "The weights are the same, rounded to fewer bits.",
        Relation::FineTuned => {
            "It has the same shape, with the weights changed in place, as further training leaves them."
        }
        Relation::Restructured => "Layers or neurons were dropped, added or moved, or the weights were rotated.",
        Relation::Merged => "Its weights are a mixture of theirs, or its layers were taken from several of them.",
        Relation::SharedEmbeddings => "Only its table of words looks borrowed, which does not make it a descendant.",
        Relation::Unrelated => {
            "No more of their neurons were found in it than chance gives. That says nothing of other models, or of what it may have learned from their output."
        }
    }
}

pub fn page(result: &Attribution, subject: &Subject) -> Document {
    let shown = |model: &ModelName| subject.show(model);
    let suspect = shown(&result.suspect.model);
    let mut page = Document::new(headline(
        if suspect.starts_with("upload:") { "The uploaded model" } else { &suspect },
        "shares its weights with",
        result,
        &shown,
    ));
    page.verdict = Some(result.verdict);
    page.finding.extend(result.relation.map(|relation| meaning(relation).into()));
    page.finding.extend(strength(result, &shown));
    page.finding.extend((result.verdict == Verdict::Derived).then(|| {
        "One descends from the other, or both from a third. The weights do not show which came first.".into()
    }));
    let hurried = result.verdict == Verdict::NoMatch && subject.request.contains(r#""depth":"quick""#);
    page.finding
        .extend(hurried.then(|| "This was a quick search, which misses some disguises that a full one finds.".into()));
    let doubts = result
        .candidates
        .iter()
        .filter(|found| {
            result.verdict == Verdict::Inconclusive || result.parents.iter().any(|parent| parent.model == found.model)
        })
        .take(3);
    page.finding
        .extend(doubts.filter_map(|doubt| Some(format!("For {}: {}.", shown(&doubt.model), doubt.reason.as_ref()?))));
    page.finding.extend(Some(declarations(result, &shown).join(". ") + ".").filter(|text| text.len() > 1));

    let (plotted, parents) = (
        &result.candidates[..result.candidates.len().min(PLOTTED)],
        result.parents.iter().map(|parent| &parent.model).collect_vec(),
    );
    let names = || Axis::names("reference", plotted.iter().map(|candidate| shown(&candidate.model)));
    let section = page.section("The evidence");
    section.text(format!(
        "A neuron is one small unit of a model, and each learns its own way of responding to words. Training a model further, shrinking it or \
         disguising it leaves those responses recognisable, while models trained apart share almost none. Forebear drew {SAMPLED_NEURONS} neurons \
         at random from every layer of each reference, and looked for them in every layer of the suspect."
    ));
    let mapped = result
        .candidates
        .iter()
        .enumerate()
        .filter(|(place, candidate)| *place == 0 || parents.contains(&&candidate.model));
    for (place, candidate) in mapped.take(HEAT_MAPS) {
        section.plot(heat_map(place, candidate, &shown(&candidate.model)));
    }
    section.plot(against_the_null(result, plotted, names())).plot(chance(result));
    section.table(
        "Every reference, nearest first",
        ["Reference", "Verdict", "Neurons found, at best", "Over all layers", "False-match rate", "Remark"],
        result.candidates.iter().map(|candidate| {
            let (found, remark) = (candidate.neuron_match.as_ref(), candidate.reason.clone());
            let best = found.map_or(ABSENT.into(), |_| format!("{} of {SAMPLED_NEURONS}", candidate.best_count()));
            let look = candidate
                .looks
                .iter()
                .find(|look| look.best == candidate.best_count() && candidate.verdict == Verdict::Derived);
            let remark = remark.or_else(|| look.map(|look| format!("by the {} look", look.look)));
            let (score, rate) = (percent(found.map(|found| found.score)), figure(candidate.false_match_rate));
            [shown(&candidate.model), words(candidate.verdict), best, score, rate, remark.unwrap_or_default()]
        }),
    );

    if parents.len() > 1 {
        let shares = result.parents.iter().enumerate().map(|(row, parent)| (parent.share, row));
        let whole = Plot::new(
            "shares",
            "Each parent's share",
            Axis::percent("share").spanning(0.0, 1.0),
            Axis::names("parent", parents.iter().map(|model| shown(model))),
        );
        let by_layer = Plot::new(
            "shares-by-layer",
            "Shares by layer",
            Axis::whole("suspect's layer"),
            Axis::percent("share").spanning(0.0, 1.0),
        );
        let by_layer = parents.iter().enumerate().fold(by_layer, |plot, (look, &model)| {
            let share = |layer: usize| {
                result.layers[layer]
                    .iter()
                    .filter(|origin| origin.model == *model)
                    .map(|origin| origin.share)
                    .sum::<f64>()
            };
            plot.with(shown(model), Style::Marked, look, (0..result.layers.len()).map(|layer| (layer, share(layer))))
        });
        page.section("The merge")
            .plot(whole.with("share", Style::Bars, 0, shares).caption("Of the weights that could be traced."))
            .plot(by_layer.caption("Lines that coincide are equal shares."));
    }
    if plotted.iter().any(|candidate| candidate.signature.is_some()) {
        let votes = || {
            plotted.iter().enumerate().filter_map(|(row, candidate)| Some((&candidate.signature.as_ref()?.votes, row)))
        };
        let plot = Plot::new(
            "votes",
            "Votes of the signature",
            Axis::percent("share of the prompts").spanning(0.0, 1.0),
            names(),
        )
        .with("invariant subspace", Style::Bars, 0, votes().map(|(votes, row)| (votes.vote_share, row)))
        .with(
            "PCA (the lower bar)",
            Style::Bars,
            GREY,
            votes().map(|(votes, row)| (votes.pca_vote_share, row)),
        );
        page.section("How alike they behave")
            .text("Each test prompt votes for the reference that represents it most as the suspect does. Some reference always wins, even among strangers, so the verdict does not rest on this.")
            .plot(plot.caption("PCA is what the same vote gives with no invariant subspace."));
    }
    page.limits(result.limits.iter().cloned().chain(screening(result)));
    page
}

fn strength(result: &Attribution, shown: &impl Fn(&ModelName) -> String) -> Option<String> {
    let (first, null) = (result.candidates.first().filter(|first| first.neuron_match.is_some())?, &result.calibration);
    let best = result.candidates.iter().map(Candidate::best_count).max()?;
    let found = match result.verdict {
        Verdict::NoMatch => format!(
            "Of {SAMPLED_NEURONS} neurons drawn from each layer of {}, the most that the search found in the suspect was {best}.",
            several(result.candidates.len(), "reference")
        ),
        _ => format!(
            "Of {SAMPLED_NEURONS} neurons drawn at random from one layer of {}, {} were found in the suspect.",
            shown(&first.model),
            first.best_count()
        ),
    };
    let rate = result.false_match_rate.filter(|_| result.verdict == Verdict::Derived).map(|rate| {
        let odds = if rate < 1e-9 {
            "less than once in a billion".into()
        } else {
            format!("about once in {}", count(format!("{:.0e}", rate.recip()).parse::<f64>().unwrap_or(0.0)))
        };
        format!(" By extrapolation, an unrelated model would do as well {odds} such searches.")
    });
    let (pairs, highest) = (count(null.unrelated_model_pairs), null.highest_unrelated_count);
    Some(format!(
        "{found} Searched the same way in {pairs} pairs of unrelated models, the most was {highest}.{}",
        rate.unwrap_or_default()
    ))
}

fn heat_map(place: usize, candidate: &Candidate, name: &str) -> Plot {
    let counts = candidate.neuron_match.as_ref().map_or(&[][..], |found| &found.pair_counts);
    // Of a very deep model, only the pairs that show anything.
    let least = usize::from(counts.iter().map(Vec::len).sum::<usize>() > MAX_CELLS) * ABOVE_CHANCE;
    let cells = counts.iter().enumerate().flat_map(|(layer, row)| {
        let cell = move |(source, found): (usize, &Option<usize>)| {
            Some((
                (layer, source as f64),
                Some([found.filter(|found| *found >= least)? as f64, SAMPLED_NEURONS as f64]),
            ))
        };
        row.iter().enumerate().filter_map(cell)
    });
    let axis = |label, layers: usize| Axis::whole(label).spanning(0.0, layers.saturating_sub(1) as f64);
    let (x, y) = (axis("suspect's layer", counts.len()), axis("reference's layer", counts.first().map_or(0, Vec::len)));
    let blank = if least > 0 || counts.iter().flatten().any(Option::is_none) {
        " Blank pairs were not counted, or showed nothing."
    } else {
        ""
    };
    Plot::new(format!("match-{}", place + 1), format!("Match with {name}"), x, y)
        .with("neurons found", Style::Cells, 0, cells)
        .caption(format!("A dark cell is a layer of the reference found in a layer of the suspect. Inherited layers make a line.{blank}"))
}

fn against_the_null(result: &Attribution, plotted: &[Candidate], names: Axis) -> Plot {
    let counts = plotted.iter().enumerate().filter(|(_, candidate)| candidate.neuron_match.is_some());
    Plot::new(
        "candidates",
        "Each reference against chance",
        Axis::whole("neurons found in the best pair of layers").spanning(0.0, SAMPLED_NEURONS as f64),
        names,
    )
    .with("neurons found", Style::Bars, 0, counts.map(|(row, candidate)| (candidate.best_count() as f64, row)))
    .shade("seen in unrelated models", [[0.0, result.calibration.highest_unrelated_count as f64]])
    .rule(DERIVED as f64, format!("derived, from {DERIVED}"))
    .rule(ABOVE_CHANCE as f64, format!("inconclusive, from {ABOVE_CHANCE}"))
    .caption(format!("Nearest first: {} of the {}.", plotted.len(), several(result.candidates.len(), "reference")))
}

fn chance(result: &Attribution) -> Plot {
    let null = &result.calibration;
    let (rates, edge) =
        (null.rates.iter().copied().enumerate().filter(|(_, rate)| *rate > 0.0), null.highest_unrelated_count);
    let found = result
        .candidates
        .iter()
        .filter_map(|candidate| Some((candidate.best_count(), candidate.false_match_rate?)))
        .unique_by(|(best, _)| *best);
    Plot::new(
        "null",
        "How often chance does as well",
        Axis::whole("neurons found"),
        Axis::log("rate, in a search of this size"),
    )
    .with("measured", Style::Line, GREY, rates.clone().take(edge + 1))
    .with("extrapolated", Style::Dashed, GREY, rates.skip(edge))
    .with("the references", Style::Dots, 1, found)
    .caption(format!(
        "An upper bound, which allows for the {} counts that this search made.",
        count(null.counts_searched)
    ))
}
