//! Several models' states of the same texts in one picture, and how well the models separate in it.

use faer::{Mat, MatRef, Scale};
use itertools::Itertools;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{GroupZones, ZoneRule, ZoneSettings};
use crate::{
    analysis::{
        algebra::{centred, gaussian, generator, principal_directions, to_lists},
        statistics::{mean, ratio},
    },
    datasets::Group,
    domain::{Error, ModelName, Progress, Result, ensure, fail},
    engine::{Site, States},
};

/// Exact t-SNE is quadratic in the points, which are models times texts.
pub const MAX_POINTS: usize = 4000;

const EPOCHS: usize = 750;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Geometry {
    pub group: String,
    pub texts: Vec<String>,
    pub models: Vec<ComparedModel>,
    /// The number of coordinates: k, capped at the smallest rank among the models.
    pub k_used: usize,
    pub perplexity: f64,
    /// Each model's states in its own invariant subspace, `Uᵀz`.
    pub invariant: Picture,
    /// The baseline: the same states under a Gaussian projection to as many coordinates.
    pub gaussian: Picture,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ComparedModel {
    pub model: ModelName,
    pub layer: usize,
    pub rank: usize,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Picture {
    /// With a model as a cluster, on all `k_used` coordinates.
    pub silhouette: f64,
    pub tsne: Scatter,
    pub pca: Scatter,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Scatter {
    /// On the two coordinates shown.
    pub silhouette: f64,
    /// For each model, for each text, x and y.
    pub points: Vec<Vec<[f64; 2]>>,
}

/// One model's part of a comparison: all that is needed once its states are gone.
pub struct View {
    about: ComparedModel,
    invariant: Mat<f64>,
    gaussian: Mat<f64>,
}

impl View {
    /// With no layer given, takes the one whose first eigenvalue has the largest share, as the paper does.
    pub fn of(
        model: ModelName,
        group: &Group,
        texts: &[String],
        states: &States,
        layer: Option<usize>,
        settings: ZoneSettings,
        seed: u64,
    ) -> Result<Self> {
        let zones = GroupZones::find(
            group,
            states,
            ZoneSettings { zone_size: 1, ..settings },
            settings.k,
            false,
            &Progress::silent(),
        )?;
        let layer = layer.or(zones.zone_by(ZoneRule::Share).pop()).unwrap_or(0);
        let subspace = match &zones.subspaces[layer] {
            Ok(subspace) => subspace,
            Err(reason) => fail!(InvalidRequest, "group {:?} has no subspace at layer {layer}: {reason}", group.name),
        };
        let placed = states.matrix(texts, Site::Block(layer));
        // Models of one width share the projection, or it alone would tell them apart.
        let random = gaussian(states.width, subspace.directions.ncols(), &mut generator(seed, "projection"));
        Ok(Self {
            about: ComparedModel { model, layer, rank: subspace.rank() },
            invariant: &placed * &subspace.directions,
            gaussian: placed * random,
        })
    }
}

/// The perplexity asked for, if that many points allow it, or else the usual one.
pub fn perplexity(asked: Option<f64>, points: usize) -> Result<f64> {
    let highest = (points - 1) as f64 / 3.0;
    let perplexity = asked.unwrap_or(highest.floor().min(30.0));
    ensure!(
        (1.0..=highest).contains(&perplexity),
        InvalidRequest,
        "with {points} points the perplexity must lie between 1 and {highest:.1}"
    );
    Ok(perplexity)
}

pub fn compare(
    group: &Group,
    texts: Vec<String>,
    views: Vec<View>,
    perplexity: f64,
    progress: &Progress,
) -> Result<Geometry> {
    let k_used = views.iter().map(|view| view.invariant.ncols()).min().unwrap_or(1);
    let (each, points) = (texts.len(), texts.len() * views.len());
    let stack = |of: fn(&View) -> &Mat<f64>| {
        Mat::from_fn(points, k_used, |row, column| of(&views[row / each])[(row % each, column)])
    };
    let (invariant, gaussian) = (stack(|view| &view.invariant), stack(|view| &view.gaussian));
    let (invariant, gaussian) = rayon::join(
        || picture(invariant, each, perplexity, progress),
        || picture(gaussian, each, perplexity, progress),
    );
    let models = views.into_iter().map(|view| view.about).collect();
    Ok(Geometry {
        group: group.name.clone(),
        texts,
        models,
        k_used,
        perplexity,
        invariant: invariant?,
        gaussian: gaussian?,
    })
}

fn picture(coordinates: Mat<f64>, each: usize, perplexity: f64, progress: &Progress) -> Result<Picture> {
    let coordinates = centred(coordinates.as_ref());
    let leading = &coordinates * principal_directions(coordinates.as_ref(), 2)?;
    let pca = Mat::from_fn(
        leading.nrows(),
        2,
        |row, column| if column < leading.ncols() { leading[(row, column)] } else { 0.0 },
    );
    let scatter = |flat: MatRef<'_, f64>| Scatter {
        silhouette: silhouette(flat, each),
        points: flat.row_iter().map(|row| [row[0], row[1]]).collect_vec().chunks(each).map(<[_]>::to_vec).collect(),
    };
    let tsne = scatter(tsne(&coordinates, &pca, perplexity, progress)?.as_ref());
    Ok(Picture { silhouette: silhouette(coordinates.as_ref(), each), tsne, pca: scatter(pca.as_ref()) })
}

/// Exact t-SNE from the PCA layout. It runs on one thread, so that sums always add up in one order.
fn tsne(coordinates: &Mat<f64>, start: &Mat<f64>, perplexity: f64, progress: &Progress) -> Result<Mat<f64>> {
    let count = coordinates.nrows();
    let to_spread = |rows: &Mat<f64>, spread: f64| {
        rows * Scale(ratio(spread * (count as f64).sqrt(), rows.norm_l2()).unwrap_or(0.0))
    };
    let points = to_lists(to_spread(coordinates, 1.0).as_ref());
    let start = to_lists(to_spread(start, 1e-4).as_ref()).concat();
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().map_err(Error::internal)?;
    let run = std::panic::AssertUnwindSafe(|| {
        let mut tsne = bhtsne::tSNE::<f64, Vec<f64>, 2>::new(&points);
        tsne.perplexity(perplexity)
            .epochs(EPOCHS)
            .learning_rate((count as f64 / 48.0).max(50.0))
            .initial_embedding(start);
        let progress = progress.clone();
        // The library has no way to stop but to unwind out of its loop.
        tsne.epoch_callback(move |epoch, _| {
            progress.step(epoch, EPOCHS).unwrap_or_else(|stop| std::panic::resume_unwind(Box::new(stop)))
        });
        tsne.exact(|a, b| a.iter().zip(b).map(|(a, b)| (a - b) * (a - b)).sum()).embedding()
    });
    let layout = pool
        .install(|| std::panic::catch_unwind(run))
        .map_err(|cause| cause.downcast().map_or_else(|_| Error::internal("t-SNE failed"), |stop| *stop))?;
    ensure!(layout.iter().all(|x| x.is_finite()), NumericalFailure, "t-SNE did not converge on these points");
    Ok(MatRef::from_row_major_slice(&layout, count, 2).to_owned())
}

/// The mean of `(b - a) / max(a, b)`, with a the mean distance to a point's own cluster and b that to
/// the nearest other. Clusters are runs of `each` rows.
fn silhouette(points: MatRef<'_, f64>, each: usize) -> f64 {
    let points = to_lists(points);
    let scores = points.par_iter().enumerate().map(|(index, point)| {
        let distance = |other: &Vec<f64>| point.iter().zip(other).map(|(a, b)| (a - b) * (a - b)).sum::<f64>().sqrt();
        let mut totals = points.chunks(each).map(|cluster| cluster.iter().map(distance).sum::<f64>()).collect_vec();
        let own = totals.remove(index / each) / (each - 1) as f64;
        let nearest = totals.into_iter().fold(f64::INFINITY, f64::min) / each as f64;
        ratio(nearest - own, nearest.max(own)).unwrap_or(0.0)
    });
    mean(scores.collect::<Vec<_>>()).unwrap_or(0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_silhouette_of_two_pairs_on_a_line_is_known() {
        // The outer points score (4.5 - 1) / 4.5 and the inner ones (3.5 - 1) / 3.5.
        let points = faer::mat![[0.0], [1.0], [4.0], [5.0]];
        assert!((silhouette(points.as_ref(), 2) - (3.5 / 4.5 + 2.5 / 3.5) / 2.0).abs() < 1e-12);
    }

    #[test]
    fn tsne_separates_far_clusters_the_same_way_every_time() {
        let noise = gaussian(60, 5, &mut generator(1, "test"));
        let points =
            Mat::from_fn(60, 5, |row, column| noise[(row, column)] + if column == row / 20 { 30.0 } else { 0.0 });
        let [first, second] = [(); 2].map(|()| picture(points.clone(), 20, 10.0, &Progress::silent()).unwrap());
        assert!(first.tsne.silhouette > 0.7, "{}", first.tsne.silhouette);
        assert_eq!(first.tsne.points, second.tsne.points);
    }
}
