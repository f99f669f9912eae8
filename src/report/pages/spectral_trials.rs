//! The parts of a spectral report's page that put the spectrum to use: injection, parts of speech and transport.

use itertools::Itertools;

use crate::{
    analysis::{
        spectral::{
            SpectralReport,
            injection::Injection,
            pos_probing::{Accuracy, BandAccuracy, PosProbing},
            transport::Transport,
        },
        statistics::PairedTest,
    },
    report::{
        Document,
        plot::{Axis, GREY, Plot, Style},
        wording::{count, figure, percent, several},
    },
};

pub fn add(page: &mut Document, result: &SpectralReport) {
    result.split_injection.iter().for_each(|found| injection(page, found));
    result.pos_probing.iter().for_each(|found| parts_of_speech(page, found));
    result.transport.iter().for_each(|found| transport(page, found));
}

fn injection(page: &mut Document, result: &Injection) {
    let overall = result.summary.iter().filter(|summary| summary.layer.is_none()).collect_vec();
    let gap = |test: &Option<PairedTest>| {
        [figure(test.as_ref().map(|test| test.difference.mean)), figure(test.as_ref().and_then(|test| test.p))]
    };
    if let Some(strongest) = overall
        .iter()
        .filter(|summary| summary.top_less_bottom.is_some())
        .max_by(|a, b| a.alpha.abs().total_cmp(&b.alpha.abs()))
    {
        let ([concepts, p], [random, _]) = (gap(&strongest.top_less_bottom), gap(&strongest.control_top_less_bottom));
        page.finding.push(format!(
            "At α = {}, the loss of fluency from injecting a concept's loud part, less that from its quiet part, is {concepts} in log-perplexity (p = {p}). For random directions it is {random}.",
            strongest.alpha
        ));
    }
    let section = page.section("Injection by band");
    section.text(format!("Each band of each concept was added to the model's state as it read {}. A rise in log-perplexity is a loss of fluency.", several(result.tokens, "token")));
    for (index, summary) in overall.iter().enumerate() {
        let (bands, rows) = (summary.bands.iter().map(|effect| effect.band), summary.bands.iter().enumerate());
        let changes = rows.clone().filter_map(|(row, effect)| {
            effect.log_perplexity_change.as_ref().map(|change| ((change.mean, row), change.interval))
        });
        let plot = Plot::new(
            format!("injection-{}", index + 1),
            format!("Cost of injection at α = {}", summary.alpha),
            Axis::linear("change of log-perplexity").spanning(0.0, 0.0),
            Axis::names("band", bands),
        )
        .with("concepts", Style::Dots, 0, changes)
        .with(
            "random directions",
            Style::Dots,
            GREY,
            rows.filter_map(|(row, effect)| Some((effect.control_log_perplexity_change?, row))),
        );
        section.plot(plot.caption("The mean over layers and concepts, with its 95% interval."));
    }
    let rows = overall.iter().flat_map(|summary| summary.bands.iter().map(|effect| (summary.alpha, effect))).map(
        |(alpha, effect)| {
            let [loss, kl, shift] = [&effect.log_perplexity_change, &effect.kl, &effect.shift]
                .map(|found| figure(found.as_ref().map(|found| found.mean)));
            [alpha.to_string(), effect.band.to_string(), loss, kl, shift, figure(effect.control_shift)]
        },
    );
    section.table(
        "The mean of the concepts",
        ["α", "Band", "Log-perplexity", "KL", "Shift towards the concept", "Shift by random directions"],
        rows,
    );
}

pub fn at_a_tenth(bands: &[BandAccuracy]) -> Option<&BandAccuracy> {
    bands.iter().find(|band| band.fraction == 0.1)
}

fn parts_of_speech(page: &mut Document, result: &PosProbing) {
    page.finding.extend(at_a_tenth(&result.bands).map(|band| {
        let [top, bottom, random] = [&band.top, &band.bottom, &band.random].map(|found| percent(found.accuracy));
        format!("A word's part of speech can be read {top} of the time from the loudest tenth, {bottom} from the quietest, and {random} from a random tenth.")
    }));
    type Space = (&'static str, usize, fn(&BandAccuracy) -> &Accuracy);
    let spaces: [Space; 3] =
        [("loudest", 0, |band| &band.top), ("quietest", 1, |band| &band.bottom), ("random", GREY, |band| &band.random)];
    let sizes = result.bands.iter().map(|band| format!("{} of the width", percent(band.fraction)));
    let plot = Plot::new(
        "parts-of-speech",
        "Accuracy on parts of speech",
        Axis::percent("accuracy"),
        Axis::names("directions used", sizes),
    )
    .rule(result.full.accuracy, "whole space")
    .rule(result.majority, "always the commonest tag")
    .caption(format!("On {} words, cross-validated, with 95% intervals.", count(result.words)));
    let plot = spaces.into_iter().fold(plot, |plot, (name, look, pick)| {
        plot.with(
            name,
            Style::Dots,
            look,
            result.bands.iter().enumerate().map(|(row, band)| ((pick(band).accuracy, row), Some(pick(band).interval))),
        )
    });
    let rows = result.bands.iter().map(|band| {
        [
            count(band.dimensions),
            percent(band.top.accuracy),
            percent(band.bottom.accuracy),
            percent(band.random.accuracy),
            percent(band.gap),
            figure(band.p),
        ]
    });
    page.section("Parts of speech").plot(plot).table(
        "Accuracy",
        ["Directions", "Loudest", "Quietest", "Random", "Loudest less quietest", "p"],
        rows,
    );
}

fn transport(page: &mut Document, result: &Transport) {
    page.finding.push(format!(
        "Carried into another language, a word reaches a cosine of {} with its translation when whitened by the real spectrum, {} by a fake one (p = {}), and {} with no map at all.",
        figure(result.whitened.cosine),
        figure(result.fake.cosine),
        figure(result.whitened_less_fake.p),
        figure(result.identity.cosine)
    ));
    let all = [
        ("no map", &result.identity),
        ("rotation alone", &result.naive),
        ("whitened", &result.whitened),
        ("whitened by a fake", &result.fake),
    ];
    let plot = Plot::new(
        "transport",
        "Transport between languages",
        Axis::linear("cosine with the translation").spanning(0.0, 0.0),
        Axis::names("method", all.map(|(name, _)| name)),
    )
    .with("mean cosine", Style::Bars, 0, all.iter().enumerate().map(|(row, (_, score))| (score.cosine, row)))
    .caption(format!("The mean of {}, each held out in turn.", several(result.pairs.len(), "pair")));
    let rows = all.map(|(name, score)| [name.into(), figure(score.cosine), percent(score.win_rate)]);
    page.section("Transport").plot(plot).table(
        "Methods",
        ["Method", "Cosine", "Pairs on which it beats rotation alone"],
        rows,
    );
}
