//! A split injection's cells, averaged over concepts and tested.

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Band, injection::InjectionCell};
use crate::analysis::statistics::{Estimate, PairedTest, mean};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct InjectionSummary {
    /// Null for each concept's mean over the layers.
    pub layer: Option<usize>,
    pub alpha: f64,
    pub bands: Vec<BandEffect>,
    /// The top band's change of log-perplexity less the bottom band's, paired by concept.
    pub top_less_bottom: Option<PairedTest>,
    /// The same for random directions. An asymmetry that they show too belongs to the bands, not to concepts.
    pub control_top_less_bottom: Option<PairedTest>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct BandEffect {
    pub band: Band,
    /// Means over concepts, with bootstrap intervals.
    pub log_perplexity_change: Option<Estimate>,
    pub kl: Option<Estimate>,
    pub shift: Option<Estimate>,
    /// Means over the band's random directions.
    pub control_log_perplexity_change: Option<f64>,
    pub control_kl: Option<f64>,
    pub control_shift: Option<f64>,
}

type Measure = fn(&InjectionCell) -> Option<f64>;

pub fn summarise(cells: &[InjectionCell], controls: &[InjectionCell], seed: u64) -> Vec<InjectionSummary> {
    let layers = controls.iter().map(|cell| Some(cell.layer)).unique().chain([None]).collect_vec();
    let alphas = controls.iter().map(|cell| cell.alpha).unique_by(|alpha| alpha.to_bits());
    let (loss, kl, shift): (Measure, Measure, Measure) =
        (|cell| Some(cell.log_perplexity_change), |cell| Some(cell.kl), |cell| cell.shift);
    let row = |(alpha, layer): (f64, Option<usize>)| {
        let by_concept = |cells: &[InjectionCell], band: Band, measure: Measure| {
            let chosen = cells.iter().filter(|cell| {
                cell.band == band && cell.alpha == alpha && layer.is_none_or(|layer| cell.layer == layer)
            });
            let grouped = chosen.into_group_map_by(|cell| &cell.concept).into_iter().sorted_by_key(|(name, _)| *name);
            grouped.filter_map(|(_, cells)| mean(cells.into_iter().filter_map(measure))).collect_vec()
        };
        let asymmetry =
            |cells| PairedTest::of(&by_concept(cells, Band::Top, loss), &by_concept(cells, Band::Bottom, loss), seed);
        let effect = |band| BandEffect {
            band,
            log_perplexity_change: Estimate::of(&by_concept(cells, band, loss), seed),
            kl: Estimate::of(&by_concept(cells, band, kl), seed),
            shift: Estimate::of(&by_concept(cells, band, shift), seed),
            control_log_perplexity_change: mean(by_concept(controls, band, loss)),
            control_kl: mean(by_concept(controls, band, kl)),
            control_shift: mean(by_concept(controls, band, shift)),
        };
        InjectionSummary {
            layer,
            alpha,
            bands: Band::ALL.map(effect).into(),
            top_less_bottom: asymmetry(cells),
            control_top_less_bottom: asymmetry(controls),
        }
    };
    alphas.cartesian_product(layers).map(row).collect()
}
