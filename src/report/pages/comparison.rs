//! A comparison's page.

use itertools::Itertools;

use super::spectral_trials::at_a_tenth;
use crate::{
    analysis::{
        comparison::Comparison,
        invariant::comparison::Geometry,
        spectral::cross_model::{PosTable, SpectralTable, TransportTable},
    },
    report::{
        Document,
        plot::{Axis, GREY, Plot, Style},
        wording::{count, figure, percent, several},
    },
};

pub fn page(result: &Comparison) -> Document {
    let Comparison { geometry, spectral, pos_probing, transport } = result;
    let sizes = [
        geometry.as_ref().map(|found| found.models.len()),
        spectral.as_ref().map(|found| found.models.len()),
        pos_probing.as_ref().map(|found| found.models.len()),
        transport.as_ref().map(|found| found.models.len()),
    ];
    let mut page =
        Document::new(format!("A comparison of {}", several(sizes.into_iter().flatten().max().unwrap_or(0), "model")));
    geometry.iter().for_each(|found| add_geometry(&mut page, found));
    spectral.iter().for_each(|found| add_spectra(&mut page, found));
    pos_probing.iter().for_each(|found| add_parts_of_speech(&mut page, found));
    transport.iter().for_each(|found| add_transport(&mut page, found));
    let pictures = geometry.as_ref().map(|_| "Different models separate under almost any projection, so a clear picture alone is no evidence of lineage. An attribution is.");
    page.limits(pictures.into_iter().chain(["A test or a correlation over a few models has little power."]));
    page
}

fn add_geometry(page: &mut Document, result: &Geometry) {
    page.finding.push(format!(
        "In their invariant subspaces the models have a silhouette of {}, where 1 is wholly apart and 0 is mixed. Under a random projection it is {}.",
        figure(result.invariant.silhouette),
        figure(result.gaussian.silhouette)
    ));
    let section = page.section("The same texts in each model");
    section.text(format!(
        "Each point is one of {} of the group “{}”, in {}.",
        several(result.texts.len(), "text"),
        result.group,
        several(result.k_used, "dimension")
    ));
    let pictures =
        [("invariant", "Invariant subspace", &result.invariant), ("random", "Random projection", &result.gaussian)];
    for (layout, (file, title, picture)) in ["t-SNE", "PCA"].into_iter().cartesian_product(pictures) {
        let scatter = if layout == "PCA" { &picture.pca } else { &picture.tsne };
        let plot = Plot::new(
            format!("{file}-{}", layout.to_lowercase()),
            format!("{title}, by {layout}"),
            Axis::linear("first coordinate"),
            Axis::linear("second coordinate"),
        );
        let plot = result.models.iter().zip(&scatter.points).enumerate().fold(plot, |plot, (look, (model, points))| {
            plot.with(&model.model, Style::Dots, look, points.iter().map(|&[x, y]| (x, y)))
        });
        section.plot(plot.caption(format!("The silhouette of this picture is {}.", figure(scatter.silhouette))));
    }
    section.table(
        "Where each model was read",
        ["Model", "Layer", "Rank"],
        result.models.iter().map(|at| [at.model.to_string(), count(at.layer), count(at.rank)]),
    );
}

fn add_spectra(page: &mut Document, result: &SpectralTable) {
    page.finding.extend(result.gini_less_matched_null.as_ref().map(|test| {
        format!(
            "Over the models, the concepts' Gini less that of random word pairs is {} (p = {}).",
            figure(test.difference.mean),
            figure(test.p)
        )
    }));
    let rows = result.models.iter().enumerate();
    let found = rows.clone().filter_map(|(row, at)| Some((at.difference_of_means.as_ref()?, row)));
    let plot = Plot::new(
        "gini",
        "Gini by the difference of means",
        Axis::linear("Gini"),
        Axis::names("model", result.models.iter().map(|at| &at.model)),
    )
    .with("concepts", Style::Dots, 0, found.clone().map(|(found, row)| (found.gini, row)))
    .with("random word pairs", Style::Dots, 1, found.map(|(found, row)| (found.matched_null_gini, row)))
    .with("random directions", Style::Dots, GREY, rows.filter_map(|(row, at)| Some((at.random_gini?, row))))
    .caption("Below 0, energy lies in directions of low variance.");
    let spectra = result.models.iter().map(|at| {
        [
            at.model.to_string(),
            count(at.outline.parameters),
            count(at.outline.width),
            figure(at.condition_number),
            percent(at.top_band_share),
            percent(at.bottom_band_share),
        ]
    });
    let concepts = result.models.iter().flat_map(|at| {
        let methods = [
            ("difference of means", &at.difference_of_means),
            ("probes", &at.probes),
            ("unembedding", &at.unembedding),
        ];
        methods.into_iter().filter_map(|(method, found)| {
            let found = found.as_ref()?;
            let specific = format!("{} of {}", found.concept_specific.len(), found.concepts);
            Some([
                at.model.to_string(),
                method.into(),
                figure(found.gini),
                figure(found.matched_null_gini),
                figure(found.scm),
                figure(found.p),
                specific,
            ])
        })
    });
    let pairs = result.scm_correlation.iter().map(|pair| {
        let (r, p) = pair.correlation.as_ref().map(|found| (found.r, found.p)).unzip();
        [pair.models[0].to_string(), pair.models[1].to_string(), figure(r), figure(p)]
    });
    page.section("Spectra")
        .plot(plot)
        .table(
            "Each model's spectrum",
            ["Model", "Parameters", "Width", "Condition number", "Top tenth", "Bottom tenth"],
            spectra,
        )
        .table(
            "Its concepts",
            ["Model", "Method", "Gini", "Random pairs' Gini", "Centre of mass", "p", "Differ singly"],
            concepts,
        )
        .table("Whether two models place the same concepts alike", ["Model", "Model", "Correlation", "p"], pairs);
}

fn add_parts_of_speech(page: &mut Document, result: &PosTable) {
    let tenths = result.models.iter().filter_map(|at| Some((at, at_a_tenth(&at.bands)?))).collect_vec();
    let ahead = tenths.iter().filter(|(_, band)| band.gap_interval[0] > 0.0).count();
    page.finding.push(format!(
        "In {ahead} of {}, parts of speech are read clearly better from the loudest tenth than from the quietest.",
        several(tenths.len(), "model")
    ));
    let plot = Plot::new(
        "parts-of-speech",
        "Loudest tenth less quietest",
        Axis::percent("difference of accuracy"),
        Axis::names("model", tenths.iter().map(|(at, _)| &at.model)),
    )
    .with(
        "difference",
        Style::Dots,
        0,
        tenths.iter().enumerate().map(|(row, (_, band))| ((band.gap, row), Some(band.gap_interval))),
    )
    .rule(0.0, "no difference")
    .caption("With 95% intervals.");
    let rows = tenths.iter().map(|(at, band)| {
        [
            at.model.to_string(),
            percent(at.full),
            percent(band.top.accuracy),
            percent(band.bottom.accuracy),
            percent(band.random.accuracy),
        ]
    });
    page.section("Parts of speech").plot(plot).table(
        "Accuracy",
        ["Model", "Whole space", "Loudest tenth", "Quietest tenth", "Random tenth"],
        rows,
    );
}

fn add_transport(page: &mut Document, result: &TransportTable) {
    page.finding.extend(result.whitened_less_fake.as_ref().map(|test| {
        format!(
            "In transport, the real spectrum's cosine less a fake's is {} over the models (p = {}).",
            figure(test.difference.mean),
            figure(test.p)
        )
    }));
    let (methods, scores) = (
        ["No map", "Rotation alone", "Whitened", "Whitened by a fake"],
        result.models.iter().map(|at| [at.identity, at.naive, at.whitened, at.fake]),
    );
    let plot = Plot::new(
        "transport",
        "Transport between languages",
        Axis::linear("cosine with the translation"),
        Axis::names("model", result.models.iter().map(|at| &at.model)),
    );
    let plot = methods.iter().enumerate().fold(plot, |plot, (look, name)| {
        plot.with(name, Style::Dots, look, scores.clone().enumerate().map(|(row, scores)| (scores[look], row)))
    });
    let rows = result.models.iter().zip(scores).map(|(at, scores)| {
        let [identity, naive, whitened, fake] = scores.map(figure);
        [at.model.to_string(), identity, naive, whitened, fake]
    });
    page.section("Transport").plot(plot).table(
        "Mean cosines",
        ["Model", methods[0], methods[1], methods[2], methods[3]],
        rows,
    );
}
