//! A projection's page.

use itertools::Itertools;

use crate::{
    analysis::{
        invariant::projection::{GroupProjection, LayerProjection, Projection},
        statistics::mean,
    },
    report::{
        Document,
        plot::{Axis, Plot, Style},
        wording::{figure, percent, several},
    },
};

const PLOTTED_GROUPS: usize = 12;
const PLOTTED_TEXTS: usize = 30;

/// Over the group's layers, each in units of its typical change of meaning, since states grow with depth.
fn relative(group: &GroupProjection, distance: impl Fn(&LayerProjection) -> f64) -> Option<f64> {
    mean(
        group
            .layers
            .iter()
            .filter(|at| at.typical_distance.changing > 0.0)
            .map(|at| distance(at) / at.typical_distance.changing),
    )
}

pub fn page(result: &Projection) -> Document {
    let (texts, groups) = (&result.texts, &result.groups);
    let distance = |group: &GroupProjection, text: usize| relative(group, |at| at.points[text].distance);
    let rewording = |group: &GroupProjection| relative(group, |at| at.typical_distance.preserving);
    let nearest = |text: usize| {
        groups.iter().filter_map(|group| Some((group, distance(group, text)?))).min_by(|a, b| a.1.total_cmp(&b.1))
    };
    let passes = |group, text| {
        distance(group, text)
            .zip(rewording(group))
            .is_some_and(|(distance, rewording)| rewording < 1.0 && distance < (rewording + 1.0) / 2.0)
    };
    let close = (0..texts.len()).filter(|&text| groups.iter().any(|group| passes(group, text))).count();
    let mut page = Document::new(format!(
        "{close} of {} can pass for a rewording of a group's question",
        several(texts.len(), "text")
    ));
    page.finding.push(
        "Each text was placed in the subspaces of a discovery. Its distance from a group's question is given in units of that group's own \
         changes of meaning, and it passes if it is nearer to the typical rewording's distance than to 1."
            .into(),
    );
    let section = page.section("Distance from each group's question");
    for (index, group) in groups.iter().take(PLOTTED_GROUPS).enumerate() {
        let (x, y) =
            (Axis::linear("distance").spanning(0.0, 1.0), Axis::names("text", texts.iter().take(PLOTTED_TEXTS)));
        let distances = (0..texts.len().min(PLOTTED_TEXTS)).filter_map(|text| Some((distance(group, text)?, text)));
        let plot = Plot::new(format!("distances-{}", index + 1), &group.name, x, y)
            .with("distance", Style::Bars, 0, distances)
            .rule(1.0, "a changed meaning");
        let plot = rewording(group).into_iter().fold(plot, |plot, typical| plot.rule(typical, "a rewording"));
        section
            .plot(plot.caption(format!("The mean of layers {}.", group.layers.iter().map(|at| at.layer).join(", "))));
    }
    let rows = texts.iter().enumerate().filter_map(|(index, text)| {
        let (group, distance) = nearest(index)?;
        let inside = mean(group.layers.iter().filter_map(|at| at.points[index].invariant_share));
        Some([
            text.chars().take(300).collect(),
            group.name.clone(),
            figure(distance),
            figure(rewording(group)),
            percent(inside),
        ])
    });
    section.table(
        "Each text's nearest group",
        ["Text", "Group", "Distance", "A rewording's", "Of its step, inside the subspace"],
        rows,
    );
    page.limits(["A subspace sees only the changes of meaning that it was found from. A text can be near in it and still mean something else."]);
    page
}
