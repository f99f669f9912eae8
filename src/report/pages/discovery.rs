//! A discovery's page.

use itertools::Itertools;

use crate::{
    analysis::{
        invariant::discovery::{Discovery, GroupDiscovery, LayerDiscovery, Selectivities},
        statistics::{mean, quantile},
    },
    report::{
        Document,
        plot::{Axis, GREY, Plot, Point, Style},
        wording::{figure, list, percent, several},
    },
};

/// Groups that get plots of their own.
const PLOTTED: usize = 12;
type Space = (&'static str, fn(&Selectivities) -> Option<f64>);
const SPACES: [Space; 3] = [
    ("invariant subspace", |of| of.invariant.all),
    ("PCA of equal rank", |of| of.pca.all),
    ("whole space", |of| of.full.all),
];

/// The layers that most zones hold, as many as a zone has.
pub fn commonest_layers<'a>(zones: impl Iterator<Item = &'a Vec<usize>> + Clone) -> Vec<usize> {
    let size = zones.clone().map(Vec::len).max().unwrap_or(0);
    zones
        .flatten()
        .copied()
        .counts()
        .into_iter()
        .k_largest_by_key(size, |&(layer, groups)| (groups, layer))
        .map(|(layer, _)| layer)
        .sorted()
        .collect()
}

fn in_zone(group: &GroupDiscovery, pick: fn(&Selectivities) -> Option<f64>) -> Option<f64> {
    mean(group.zone.0.iter().filter_map(|&layer| pick(group.layers.get(layer)?.selectivity.as_ref()?)))
}

/// Each layer's median over the groups, with their lowest and highest.
fn by_layer(groups: &[GroupDiscovery], pick: impl Fn(&LayerDiscovery) -> Option<f64>) -> Vec<Point> {
    let values =
        groups.iter().flat_map(|group| &group.layers).filter_map(|at| Some((at.layer, pick(at)?))).into_group_map();
    let point = |(layer, values): (usize, Vec<f64>)| {
        let [low, median, high] = [0.0, 0.5, 1.0].map(|share| quantile(values.clone(), share));
        Point { x: layer as f64, y: median, range: (values.len() > 1).then_some([low, high]) }
    };
    values.into_iter().sorted_by_key(|(layer, _)| *layer).map(point).collect()
}

/// Eigenvalues and selectivity. `suffix` ends the files' names, and `about` the titles.
fn plots(groups: &[GroupDiscovery], suffix: &str, about: &str) -> [Plot; 2] {
    let zone = commonest_layers(groups.iter().map(|group| &group.zone.0));
    let start = |name: &str, title: &str, y| {
        Plot::new(format!("{name}{suffix}"), format!("{title}{about}"), Axis::whole("layer"), Axis::log(y))
            .zone("zone", &zone)
    };
    let eigenvalues = ["largest", "second", "third"].iter().enumerate().fold(
        start("eigenvalues", "Eigenvalues by layer", "eigenvalue"),
        |plot, (rank, name)| {
            let points = by_layer(groups, |at| at.eigenvalues.get(rank).copied());
            plot.with(
                name,
                Style::Marked,
                rank,
                points.into_iter().map(|point| Point { range: point.range.filter(|_| rank == 0), ..point }),
            )
        },
    );
    let selectivity = SPACES.iter().enumerate().fold(
        start("selectivity", "Selectivity by layer", "meaning over wording"),
        |plot, (look, (name, pick))| {
            let points = by_layer(groups, |at| pick(at.selectivity.as_ref()?));
            plot.with(
                name,
                Style::Marked,
                look,
                points.into_iter().map(|point| Point { range: point.range.filter(|_| look == 0), ..point }),
            )
        },
    );
    [eigenvalues, selectivity]
}

pub fn page(result: &Discovery, model: &str) -> Document {
    let (groups, zone) = (&result.groups, commonest_layers(result.groups.iter().map(|group| &group.zone.0)));
    let holders = |layer: &usize| groups.iter().filter(|group| group.zone.0.contains(layer)).count();
    let agreed = zone.iter().filter(|layer| 2 * holders(layer) > groups.len()).collect_vec();
    let mut page = Document::new(match agreed.as_slice() {
        _ if zone.is_empty() => format!("No layer of {model} has an invariant subspace for these prompts"),
        [] => format!("The groups disagree on where {model} keeps meaning"),
        layers => {
            let most = if groups.len() > 1 { ", for most groups," } else { "" };
            format!(
                "The invariant zone of {model}{most} holds layer{} {}",
                if layers.len() > 1 { "s" } else { "" },
                list(layers)
            )
        }
    });
    let overall = SPACES.map(|(_, pick)| {
        Some(groups.iter().filter_map(|group| in_zone(group, pick)).collect_vec())
            .filter(|all| !all.is_empty())
            .map(|all| quantile(all, 0.5))
    });
    if let [Some(invariant), Some(pca), Some(full)] = overall {
        page.finding.push(format!(
            "Inside a group's zone and subspace, changing a prompt's meaning moves the model's state {} times as much as rewording it does \
             (in squared distance, on prompts held out; the median of {}). PCA gives {} and the whole space {}, so the subspace {}.",
            figure(invariant),
            several(groups.len(), "group"),
            figure(pca),
            figure(full),
            if invariant > pca.max(full) { "is ahead of both baselines" } else { "is no better than a baseline" }
        ));
    }
    let agreement = &result.zone_agreement;
    let rules = [
        ("largest eigenvalue", &agreement.leading),
        ("its share", &agreement.share),
        ("selectivity", &agreement.selectivity),
    ];

    let ([eigenvalues, selectivity], medians) =
        (plots(groups, "", ""), "The median of the groups, in a band from the lowest to the highest.");
    let energy = |chance: bool, pca: bool| {
        let each = result
            .nuisance_energy
            .layers
            .iter()
            .filter_map(move |at| Some((at.layer, if chance { at.energy.chance } else { at.energy.mean }?)));
        each.map(move |(layer, energy)| (layer, if pca { energy.pca } else { energy.nuisance }))
    };
    let nuisance = Plot::new("nuisance-energy", "Nuisance energy by layer", Axis::whole("layer"), Axis::percent("outside the subspace").spanning(0.0, 1.0))
        .with("invariant subspace", Style::Marked, 0, energy(false, false))
        .with("PCA of equal rank", Style::Marked, 1, energy(false, true))
        .with("chance", Style::Dashed, GREY, energy(true, false))
        .zone("zone", &zone)
        .caption("How much of the step from one group's meaning to another's the first group's subspace misses. Lower is better.");
    page.section("Where meaning is kept")
        .text("A group is one question in many wordings, with others that change its meaning. Its invariant subspace is the few directions in which meaning moves the state much and wording little, and its zone is the layers where that is strongest.")
        .plot(selectivity.caption(format!("{medians} Above 1, meaning counts for more than wording.")))
        .plot(eigenvalues.caption(format!("{medians} The shaded layers are those that most zones hold.")))
        .plot(nuisance)
        .table(
            "Each group's zone, and its selectivity there",
            ["Group", "Zone", "Invariant subspace", "PCA", "Whole space"],
            groups.iter().map(|group| {
                let [invariant, pca, full] = SPACES.map(|(_, pick)| figure(in_zone(group, pick)));
                [group.name.clone(), group.zone.0.iter().join(", "), invariant, pca, full]
            }),
        )
        .table(
            "How far the groups' zones overlap",
            ["Zones chosen by", "Overlap", "By chance"],
            rules.iter().filter(|_| groups.len() > 1).map(|(rule, found)| [(*rule).into(), percent(found.jaccard), percent(found.chance)]),
        );
    if groups.len() > 1 {
        let section = page.section(format!("Group by group, for the first {}", groups.len().min(PLOTTED)));
        section.folded = true;
        for (index, group) in groups.chunks(1).take(PLOTTED).enumerate() {
            plots(group, &format!("-{}", index + 1), &format!(": {}", group[0].name))
                .into_iter()
                .for_each(|plot| _ = section.plot(plot));
        }
    }
    page.limits([
        "Eigenvalues mostly reflect the regulariser, so judge a layer by its selectivity.",
        "A subspace is found from a few prompts, and has at most one direction fewer than there are changes of meaning.",
        "That a direction tells meanings apart does not show that the model uses it. A sweep tests that.",
    ]);
    page
}
