//! A sweep's page.

use itertools::Itertools;

use super::discovery::commonest_layers;
use crate::{
    analysis::invariant::{Average, Component, Donor, sweep::Sweep},
    report::{
        Document,
        plot::{Axis, Plot, Style},
        wording::{ABSENT, count, figure, several},
    },
};

const DONORS: [(Donor, &str); 3] =
    [(Donor::Preserving, "a rewording"), (Donor::Changing, "a changed meaning"), (Donor::Between, "another topic")];
type Along = fn(&Average) -> f64;
const KL: &str = "change of the output (KL)";

/// The k and the α that the plots by layer show: the largest k, and the α nearest to 1 that is not 0.
#[derive(Clone, Copy)]
struct Shown(usize, f64);

impl Shown {
    fn of(self, all: &[Average], component: Component, donor: Donor) -> impl Iterator<Item = &Average> {
        all.iter().filter(move |at| (at.component, at.donor, at.k, at.alpha) == (component, donor, self.0, self.1))
    }

    fn by_layer(self, all: &[Average], component: Component, donor: Donor) -> Vec<(usize, f64)> {
        self.of(all, component, donor)
            .filter_map(|at| Some((at.layer?, at.kl)))
            .sorted_by_key(|(layer, _)| *layer)
            .collect()
    }
}

pub fn page(result: &Sweep, model: &str) -> Document {
    let (summary, cells) = (&result.summary, &result.cells);
    let alpha = cells
        .iter()
        .map(|cell| cell.alpha)
        .filter(|alpha| *alpha != 0.0)
        .min_by(|a, b| (a - 1.0).abs().total_cmp(&(b - 1.0).abs()));
    let shown = Shown(cells.iter().map(|cell| cell.k).max().unwrap_or(0), alpha.unwrap_or(1.0));
    let in_zone = |all: &[Average], component, donor| shown.of(all, component, donor).next().map(|at| at.kl);
    let [kept, changed, _] = DONORS.map(|(donor, _)| in_zone(&summary.zone, Component::Invariant, donor));
    let mut page = Document::new(match kept.zip(changed).filter(|(kept, _)| *kept > 0.0) {
        Some((kept, changed)) => format!(
            "In the zone of {model}, swapping in a changed meaning moves the output {} times as much as swapping in a rewording",
            figure(changed / kept)
        ),
        None => format!("How swaps change the output of {model}"),
    });
    page.finding.push(format!(
        "Forebear took the part of a prompt's state that lies in its invariant subspace, or else all the rest, moved it towards another prompt's (by α = {}, where 1 is all the way), and \
         let the model run on. It measured {} in {}, as the KL divergence of the next token: 0 is no change.",
        shown.1,
        several(cells.len(), "cell"),
        several(result.groups.len(), "group")
    ));
    let controls = result
        .controls
        .iter()
        .flat_map(|controls| [("PCA", &controls.pca.summary), ("random", &controls.random.summary)])
        .collect_vec();
    if let Some((kept, changed)) = kept.zip(changed) {
        let others = controls.iter().filter_map(|(name, summary)| {
            let [kept, changed] =
                [Donor::Preserving, Donor::Changing].map(|donor| in_zone(&summary.zone, Component::Invariant, donor));
            Some(format!(" With a {name} subspace of equal rank they give {} and {}.", figure(changed?), figure(kept?)))
        });
        page.finding.push(format!(
            "In the subspace, a changed meaning gives {} and a rewording {}.{}",
            figure(changed),
            figure(kept),
            others.format("")
        ));
    }

    let zone = commonest_layers(result.groups.iter().map(|group| &group.zone));
    let start = |name: String, title: String| {
        Plot::new(name, title, Axis::whole("layer"), Axis::log(KL))
            .zone("zone", &zone)
            .caption(format!("The mean of the groups, at k = {} (or the rank, if less) and α = {}.", shown.0, shown.1))
    };
    let section = page.section("The effect of a swap, layer by layer");
    let components =
        [(Component::Invariant, "Swapping the invariant part"), (Component::Nuisance, "Swapping all the rest")];
    for (component, title) in components {
        let donors = DONORS.iter().enumerate();
        section.plot(donors.fold(start(format!("kl-{component}"), title.into()), |plot, (look, (donor, name))| {
            plot.with(format!("from {name}"), Style::Marked, look, shown.by_layer(&summary.by_layer, component, *donor))
        }));
    }
    let alongs: [(_, _, Along); 2] = [("alpha", "strength α", |at| at.alpha), ("k", "dimensions k", |at| at.k as f64)];
    for (name, label, along) in alongs {
        let other_is_shown = |at: &Average| if name == "k" { at.alpha == shown.1 } else { at.k == shown.0 };
        let fixed = summary.zone.iter().filter(|at| at.component == Component::Invariant && other_is_shown(at));
        if fixed.clone().map(along).map(f64::to_bits).unique().count() > 1 {
            let plot = Plot::new(
                format!("kl-by-{name}"),
                format!("The invariant part, by {label}"),
                Axis::linear(label),
                Axis::linear(KL),
            );
            section.plot(DONORS.iter().enumerate().fold(
                plot.caption("In each group's zone."),
                |plot, (look, (donor, name))| {
                    let points = fixed.clone().filter(|at| at.donor == *donor).map(|at| (along(at), at.kl));
                    plot.with(format!("from {name}"), Style::Marked, look, points.sorted_by(|a, b| a.0.total_cmp(&b.0)))
                },
            ));
        }
    }
    let donor_name =
        |donor: Donor| DONORS.iter().find(|(named, _)| *named == donor).map_or(ABSENT, |(_, name)| name).to_owned();
    section.table(
        "In each group's zone, averaged",
        ["Part swapped", "From", "k", "α", "KL", "Logit MSE"],
        summary.zone.iter().map(|at| {
            [
                at.component.to_string(),
                donor_name(at.donor),
                count(at.k),
                at.alpha.to_string(),
                figure(at.kl),
                figure(at.mse),
            ]
        }),
    );
    section.table(
        "KL of the invariant part, by group",
        ["Group", "Zone", "From a rewording", "From a changed meaning", "From another topic"],
        result.groups.iter().map(|group| {
            let own = |donor| {
                shown
                    .of(&summary.by_group, Component::Invariant, donor)
                    .find(|at| at.group.as_ref() == Some(&group.name))
            };
            let [kept, changed, between] = DONORS.map(|(donor, _)| figure(own(donor).map(|at| at.kl)));
            [group.name.clone(), group.zone.iter().join(", "), kept, changed, between]
        }),
    );
    if !controls.is_empty() {
        let section = page.section("Against other subspaces");
        section.text("The same swaps in PCA and random subspaces of equal rank. A subspace of meaning should respond to a changed meaning and ignore a rewording.");
        for (donor, name) in DONORS {
            let all = [("invariant", summary)].into_iter().chain(controls.iter().copied()).enumerate();
            section.plot(all.fold(
                start(format!("controls-{donor}"), format!("Swaps from {name}")),
                |plot, (look, (name, summary))| {
                    plot.with(
                        format!("{name} subspace"),
                        Style::Marked,
                        look,
                        shown.by_layer(&summary.by_layer, Component::Invariant, donor),
                    )
                },
            ));
        }
    }
    let limits = [
        (true, "Only the last token's state is swapped, and only the next token is measured.".to_owned()),
        (controls.is_empty(), "No control was run. A changed meaning differs more than a rewording in most subspaces; send \"controls\": true to compare.".into()),
        (!result.skipped.is_empty(), format!("{} of a group had no subspace to swap.", several(result.skipped.len(), "layer"))),
    ];
    page.limits(limits.into_iter().filter(|(applies, _)| *applies).map(|(_, limit)| limit));
    page
}
