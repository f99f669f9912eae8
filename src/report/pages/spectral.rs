//! A spectral report's page: the spectrum, and where concepts lie in it.

use itertools::Itertools;

use super::spectral_trials;
use crate::{
    analysis::spectral::{ConceptFigures, NullFigures, SpectralReport, SpectrumSummary},
    report::{
        Document,
        plot::{Axis, GREY, Plot, Point, Style},
        wording::{count, figure, percent, several},
    },
};

const PLOTTED_CONCEPTS: usize = 40;

/// A way to find concept directions: its files' name, its name, and what it found.
type Method<'a> = (String, String, &'a ConceptFigures);

fn methods(result: &SpectralReport) -> Vec<Method<'_>> {
    let named = [
        ("difference of means", &result.difference_of_means),
        ("probes", &result.probes),
        ("unembedding", &result.unembedding),
    ];
    let named = named.into_iter().filter_map(|(name, figures)| Some((name.to_owned(), figures.as_ref()?)));
    let features =
        result.sae.iter().flat_map(|sae| &sae.by_top_k).map(|top| (format!("top {} features", top.k), &top.figures));
    named.chain(features).map(|(name, figures)| (name.replace(' ', "-"), name, figures)).collect()
}

fn sentence((_, name, figures): &Method<'_>) -> Option<String> {
    let (gini, null) = (figures.gini?, figures.matched_null.as_ref()?.mean.gini);
    let place = match (figures.concept_specific, gini < null) {
        (false, _) => "cannot be told from",
        (true, true) => "lie in quieter directions than",
        (true, false) => "lie in louder directions than",
    };
    let specific = figures.concepts.values().filter(|concept| concept.concept_specific).count();
    Some(format!(
        "By {name}, concepts {place} random pairs of the same words: Gini {} against {}, p = {}. Taken singly, {specific} of {} differ.",
        figure(gini),
        figure(null),
        figure(figures.p),
        figures.concepts.len()
    ))
}

pub fn page(result: &SpectralReport, model: &str) -> Document {
    let (spectrum, methods) = (&result.spectrum, methods(result));
    let specific = methods.iter().filter(|(.., figures)| figures.concept_specific).count();
    let mut page =
        Document::new(match (methods.iter().filter(|(.., figures)| figures.p.is_some()).count(), specific) {
            (0, _) => format!("The spectrum of {model}"),
            (_, 0) => format!("In the spectrum of {model}, concepts cannot be told from random word pairs"),
            (all, _) => format!(
                "In the spectrum of {model}, concepts differ from random word pairs by {specific} of {}",
                several(all, "method")
            ),
        });
    page.finding.push(format!(
        "The model's output varies much in some directions (loud) and little in others (quiet). The loudest tenth holds {} of the variance, and the quietest {}.",
        percent(spectrum.top_band_share),
        percent(spectrum.bottom_band_share)
    ));
    page.finding.extend(methods.iter().filter_map(sentence));

    let (width, band) = (spectrum.eigenvalues.len() as f64, spectrum.band_size as f64);
    let eigenvalues =
        Plot::new("spectrum", "The spectrum", Axis::whole("direction, loudest first"), Axis::log("variance"))
            .with(
                "eigenvalue",
                Style::Line,
                0,
                (1usize..).zip(spectrum.eigenvalues.iter().copied().take(spectrum.rank)),
            )
            .shade("top and bottom tenth", [[0.5, band + 0.5], [width - band + 0.5, width + 0.5]])
            .caption(format!(
                "Of the output rows of {} tokens. The condition number is {}.",
                count(spectrum.tokens),
                figure(spectrum.condition_number)
            ));
    let section = page.section("The spectrum, and where concepts lie in it");
    section.plot(eigenvalues);
    if !methods.is_empty() {
        section.text("A curve that runs below the diagonal, and so a Gini below 0, puts a direction's energy among the quiet directions. Random directions do that already, so concepts are judged against random pairs of the same words.");
    }
    for (file, name, figures) in &methods {
        section.plot(curves(file, name, figures, spectrum, result.random_directions.as_ref()));
    }
    let layers = || result.by_layer.iter().flatten();
    section.plot(
        Plot::new("gini-by-layer", "Gini by layer", Axis::whole("layer"), Axis::linear("Gini"))
            .with(
                "random word pairs",
                Style::Dashed,
                GREY,
                layers().filter_map(|at| {
                    at.figures.matched_null.as_ref().map(|null| ((at.layer, null.mean.gini), Some(null.gini_range)))
                }),
            )
            .with("concepts", Style::Marked, 0, layers().filter_map(|at| Some((at.layer, at.figures.gini?))))
            .caption("By the difference of means. The band holds 95% of the random draws."),
    );
    let rows = methods.iter().map(|(_, name, figures)| {
        let null = figures.matched_null.as_ref().map(|null| &null.mean);
        [
            name.clone(),
            figure(figures.gini),
            figure(null.map(|null| null.gini)),
            figure(figures.scm),
            figure(null.map(|null| null.scm)),
            figure(figures.p),
        ]
    });
    section.table(
        "The mean of the concepts",
        ["Method", "Gini", "Random pairs' Gini", "Centre of mass", "Random pairs' centre", "p"],
        rows,
    );
    if !methods.is_empty() {
        let section = page.section("Concept by concept");
        methods.iter().for_each(|method| _ = section.plot(concepts(method)));
        let unusable = methods.iter().flat_map(|(_, name, figures)| {
            figures.unusable.iter().map(move |(concept, reason)| [name.clone(), concept.clone(), reason.clone()])
        });
        section.table("Concepts that could not be used", ["Method", "Concept", "Reason"], unusable);
    }
    spectral_trials::add(&mut page, result);
    page.limits([
        "Beating the null says that a concept lies elsewhere than random pairs do, not why.",
        "The spectrum depends on which tokens it is taken over. Compare figures only under the same choice.",
    ]);
    page
}

fn curves(
    file: &str,
    name: &str,
    figures: &ConceptFigures,
    spectrum: &SpectrumSummary,
    random: Option<&NullFigures>,
) -> Plot {
    let curve = |energy: &[f32], ranges: &[[f32; 2]]| {
        let points = spectrum.curve_variance.iter().zip(energy).enumerate();
        let points = points.map(|(at, (&x, &y))| Point {
            x,
            y: y.into(),
            range: ranges.get(at).map(|range| range.map(f64::from)),
        });
        energy.first().map(|_| (0.0, 0.0).into()).into_iter().chain(points).collect_vec()
    };
    let of_null =
        |null: Option<&NullFigures>| null.map_or(Vec::new(), |null| curve(&null.mean.curve, &null.curve_range));
    Plot::new(
        format!("curve-{file}"),
        format!("Cumulative energy: {name}"),
        Axis::percent("variance, loudest first"),
        Axis::percent("energy"),
    )
    .with("even", Style::Line, GREY, [(0.0, 0.0), (1.0, 1.0)])
    .with("random directions", Style::Dashed, GREY, of_null(random))
    .with("random word pairs", Style::Dashed, 1, of_null(figures.matched_null.as_ref()))
    .with("concepts", Style::Line, 0, curve(&figures.curve, &[]))
    .caption("The mean of the concepts. A band holds 95% of single random draws; a mean of many varies less.")
}

fn concepts((file, name, figures): &Method<'_>) -> Plot {
    let all = figures.concepts.iter().sorted_by(|a, b| a.1.p.total_cmp(&b.1.p)).take(PLOTTED_CONCEPTS).collect_vec();
    let names = all.iter().map(|(name, concept)| format!("{name}{}", if concept.concept_specific { " *" } else { "" }));
    let rows = all.iter().map(|(_, concept)| concept).enumerate();
    Plot::new(format!("concepts-{file}"), format!("Gini: {name}"), Axis::linear("Gini"), Axis::names("concept", names))
        .with("the concept", Style::Dots, 0, rows.clone().map(|(row, concept)| (concept.figures.gini, row)))
        .with(
            "95% of random word pairs",
            Style::Dots,
            GREY,
            rows.map(|(row, concept)| ((concept.matched_null.mean.gini, row), Some(concept.matched_null.gini_range))),
        )
        .caption(format!(
            "{} of {}, most unlike chance first. * marks those that differ after correcting for their number.",
            all.len(),
            several(figures.concepts.len(), "concept")
        ))
}
