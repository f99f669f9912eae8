//! The directions in which meaning changes a state much and wording changes it little.

use faer::{Mat, MatRef, Scale, Side, linalg::solvers::Solve};

use crate::{
    analysis::algebra::{Eigen, centred, orthonormal, principal_directions},
    datasets::Group,
    domain::{Code, Result},
    engine::{Site, States},
};

/// States whose variance is below this share of their squared length differ only by f32 rounding.
const NO_VARIATION: f64 = 1e-12;

pub struct Subspace {
    /// Largest first, up to the numerical rank.
    pub eigenvalues: Vec<f64>,
    /// Orthonormal, and its first k columns span the top k eigenvectors.
    pub directions: Mat<f64>,
}

/// A subspace, or the reason that there is none.
pub type Found = std::result::Result<Subspace, &'static str>;

/// The rows centred and divided by sqrt(count), unless they do not vary.
fn spread(rows: MatRef<'_, f64>) -> Option<Mat<f64>> {
    let centred = centred(rows);
    let varies = centred.squared_norm_l2() > NO_VARIATION * rows.squared_norm_l2();
    varies.then(|| centred * Scale((rows.nrows() as f64).sqrt().recip()))
}

impl Subspace {
    /// Solves `AᵀA v = λ (BᵀB + εI) v` with `ε = ridge · trace(BᵀB) / d`, where B is the spread of
    /// the preserving states and A that of the changing ones. No d x d matrix is formed:
    ///
    /// ```text
    /// M = (A - A Bᵀ (B Bᵀ + εI)⁻¹ B) / ε      (λ, w) are the eigenpairs of A Mᵀ      v = Mᵀ w
    /// ```
    ///
    /// At most `keep` directions are kept.
    pub fn solve(preserving: MatRef<'_, f64>, changing: MatRef<'_, f64>, ridge: f64, keep: usize) -> Result<Found> {
        let Some(b) = spread(preserving) else {
            return Ok(Err("the meaning-preserving prompts all have the same state here"));
        };
        let Some(a) = spread(changing) else {
            return Ok(Err("the meaning-changing prompts all have the same state here"));
        };
        let epsilon = ridge * b.squared_norm_l2() / b.ncols() as f64;
        let gram = &b * b.transpose() + Mat::<f64>::identity(b.nrows(), b.nrows()) * Scale(epsilon);
        let gram = gram
            .llt(Side::Lower)
            .map_err(|_| Code::NumericalFailure.because("the ridge is too small for these states; raise it"))?;
        let m = (&a - gram.solve(&b * a.transpose()).transpose() * &b) * Scale(epsilon.recip());
        let mut eigen = Eigen::of((&a * m.transpose()).as_ref())?;
        let rank = eigen.rank().min(a.nrows() - 1).min(a.ncols());
        eigen.values.truncate(rank);
        let directions = orthonormal((m.transpose() * eigen.vectors.subcols(0, rank.min(keep))).as_ref());
        Ok(if rank == 0 {
            Err("the meaning-changing states have rank 0 here")
        } else {
            Ok(Self { eigenvalues: eigen.values, directions })
        })
    }

    /// A group's subspace, from its discovery split.
    pub fn of(group: &Group, states: &States, site: Site, ridge: f64, keep: usize) -> Result<Found> {
        let (preserving, changing) =
            (states.matrix(&group.discovery.preserving, site), states.matrix(&group.discovery.changing, site));
        Self::solve(preserving.as_ref(), changing.as_ref(), ridge, keep)
    }

    pub fn rank(&self) -> usize {
        self.eigenvalues.len()
    }

    /// U, with k capped at the number of directions kept.
    pub fn basis(&self, k: usize) -> MatRef<'_, f64> {
        self.directions.subcols(0, k.min(self.directions.ncols()))
    }
}

/// The baseline: the top k principal directions of the anchor and the discovery split.
pub fn pca_basis(group: &Group, states: &States, site: Site, k: usize) -> Result<Mat<f64>> {
    let prompts = std::iter::once(group.anchor.as_str()).chain(group.discovery.prompts());
    principal_directions(states.matrix(prompts, site).as_ref(), k)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::analysis::algebra::{gaussian, generator};

    /// Whitens by the d x d matrix itself, the way that the low-rank solve avoids.
    fn dense(preserving: &Mat<f64>, changing: &Mat<f64>, ridge: f64) -> (Vec<f64>, Mat<f64>) {
        let (b, a) = (spread(preserving.as_ref()).unwrap(), spread(changing.as_ref()).unwrap());
        let epsilon = ridge * b.squared_norm_l2() / b.ncols() as f64;
        let whiten =
            Eigen::of((b.transpose() * &b).as_ref()).unwrap().apply(b.ncols(), |value| (value + epsilon).powf(-0.5));
        let eigen = Eigen::of((&whiten * a.transpose() * &a * &whiten).as_ref()).unwrap();
        (eigen.values, whiten * eigen.vectors)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_low_rank_solve_equals_the_dense_one(seed in 0..1000u64, n in 2..30usize, m in 2..30usize, d in 4..24usize) {
            let mut random = generator(seed, "test");
            let (preserving, changing) = (gaussian(n, d, &mut random), gaussian(m, d, &mut random));
            let found = Subspace::solve(preserving.as_ref(), changing.as_ref(), 1e-4, 3).unwrap().unwrap();
            let (values, vectors) = dense(&preserving, &changing, 1e-4);
            prop_assert_eq!(found.rank(), (m - 1).min(d));
            for (ours, theirs) in found.eigenvalues.iter().zip(values) {
                prop_assert!((ours / theirs - 1.0).abs() < 1e-5);
            }
            let expected = orthonormal(vectors.subcols(0, found.directions.ncols()));
            prop_assert!((&found.directions - expected).norm_max() < 1e-5);
        }
    }

    #[test]
    fn a_planted_direction_is_found_under_louder_nuisance() {
        let mut random = generator(3, "test");
        let axes = orthonormal(gaussian(64, 4, &mut random).as_ref());
        let (planted, nuisance) = (axes.subcols(0, 1), axes.subcols(1, 3));
        let mut wording = || {
            gaussian(12, 3, &mut random) * nuisance.transpose() * Scale(10.0)
                + gaussian(12, 64, &mut random) * Scale(1e-3)
        };
        let (preserving, changing) =
            (wording(), wording() + gaussian(12, 1, &mut generator(4, "test")) * planted.transpose());
        let found = Subspace::solve(preserving.as_ref(), changing.as_ref(), 1e-4, 1).unwrap().unwrap();
        assert!((found.directions.transpose() * planted)[(0, 0)].abs() > 0.999);
        assert!((principal_directions(changing.as_ref(), 1).unwrap().transpose() * planted)[(0, 0)].abs() < 0.2);
    }

    #[test]
    fn states_that_do_not_vary_give_a_reason_and_no_subspace() {
        let changing = gaussian(5, 8, &mut generator(5, "test"));
        assert!(Subspace::solve(Mat::full(5, 8, 0.3).as_ref(), changing.as_ref(), 1e-4, 3).unwrap().is_err());
    }
}
