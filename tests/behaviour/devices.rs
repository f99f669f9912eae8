//! Workers and their devices: a GPU's operations rehearsed on the CPU, and the pool of resident models.

use std::sync::Arc;

use forebear::{
    domain::{Progress, Rows},
    engine::{Batch, Compute, Effects, Model, Pass, Patched, Watch},
};
use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{
    Answer, Llama, Service, assert_close, attribute, eventually, fixture, items, number, numbers, open,
};

/// Two rows, each patched weakly and strongly after the first block.
fn effects(name: &str, compute: Compute, watch: Watch<'_>) -> Vec<Effects> {
    let (model, progress) =
        (Model::new(Arc::new(open(&fixture(name)).unwrap()), compute, true).unwrap(), Progress::silent());
    let (mut batch, width) = (Batch::default(), model.spec().width);
    let rows = batch.add(&[5, 9, 2, 7]);
    let shifts = Rows::new((0..4 * width).map(|at| (at as f32).sin() * [0.01, 1.0][at / width % 2]).collect(), width);
    let mut pass = Pass::start(&model, &batch).unwrap();
    pass.advance(&progress).unwrap();
    let first = pass.branch(&[&rows[2..3], &rows[2..3], &rows[3..], &rows[3..]], &shifts).unwrap();
    (1..model.spec().layers).for_each(|_| pass.advance(&progress).unwrap());
    let sets = [0, 1].map(|set| Patched { base: rows[2 + set], copies: vec![first + 2 * set, first + 2 * set + 1] });
    let mut all = Vec::new();
    pass.effects(&sets, watch, &progress, |_, effects| all.push(effects)).unwrap();
    all
}

#[test]
fn a_gpus_reductions_give_the_cpus_figures() {
    let figures = |effects: &Effects| -> Vec<f64> {
        let changes = effects
            .changes
            .iter()
            .flat_map(|change| [change.kl as f32, change.mse as f32].into_iter().chain(change.log_ratios.clone()));
        let tokens = effects.most_changed.iter().flat_map(|&(token, before, after)| [token as f32, before, after]);
        changes.chain(effects.base_log_p.clone()).chain(tokens).map(f64::from).collect()
    };
    // Gemma 2 caps its logits.
    for name in ["llama", "gpt2", "families/gemma2"] {
        for watch in [Watch::MostChanged, Watch::Tokens(&[1, 8, 30])] {
            let [cpu, gpu] = [Compute::cpu(), Compute::portable()].map(|compute| effects(name, compute, watch));
            assert!(cpu[1].changes[1].kl > 1e-6 && cpu[1].most_changed.len() + cpu[1].base_log_p.len() >= 3);
            assert_close(
                &gpu.iter().flat_map(figures).collect::<Vec<_>>(),
                &cpu.iter().flat_map(figures).collect::<Vec<_>>(),
                5e-3,
            );
        }
    }
}

#[test]
fn a_gpus_products_add_up_over_blocks_whichever_way_a_matrix_lies() {
    let checkpoint = open(&fixture("llama")).unwrap();
    let vectors = Rows::new((0..5 * 32).map(|at| (at as f32).cos()).collect(), 32);
    let (reads, writes) = checkpoint.mlps(1).remove(0);
    for weight in [reads, writes] {
        let [cpu, gpu] = [Compute::cpu(), Compute::portable().with_batch_bytes(50_000)]
            .map(|compute| compute.dots(&weight, &vectors).unwrap());
        assert!((cpu.view() - gpu.view()).norm_max() < 1e-5 && cpu.view().norm_max() > 0.1);
    }
}

#[tokio::test]
async fn a_rehearsed_gpu_agrees_with_the_cpu_within_its_rounding() {
    let mut results = Vec::new();
    for device in ["cpu", "rehearsal"] {
        let service = Service::with(json!({"device": device})).await;
        service.register("parent", &Llama::new(1)).await;
        let audit = attribute(&service, &Llama::new(1).noisy(0.1), json!({})).await;
        assert_eq!((&audit["parent"], &audit["reproduce"]["device"]), (&json!("parent"), &json!(device)));
        let sweep = service.run("/sweeps", json!({"model": "file:llama", "groups": ["cats"]})).await.result();
        let report =
            service.run("/spectral-reports", json!({"model": "file:llama", "analyses": ["spectrum"]})).await.result();
        let kl: Vec<_> = items(&sweep["cells"]).iter().map(|cell| number(&cell["kl"])).collect();
        results.push((kl, numbers(&report["spectrum"]["eigenvalues"])));
        service.stop().await;
    }
    assert_close(&results[1].0, &results[0].0, 0.15);
    assert_close(&results[1].1, &results[0].1, 1e-9);
}

/// Waits until the worker holds just these models.
async fn holds(service: &Service, models: Value) -> Value {
    let names = |system: &Value| {
        json!(items(&system["workers"][0]["resident"]).iter().map(|held| &held["model"]).collect::<Vec<_>>())
    };
    eventually(async || Some(service.get("/system").await.json).filter(|system| names(system) == models)).await
}

#[tokio::test]
async fn a_pinned_model_stays_on_the_device_until_it_is_evicted() {
    let service = Service::with(json!({"device": "rehearsal", "gpu_memory_budget_mib": 1})).await;
    let run = async |name: &str| service.run("/discoveries", json!({"model": name, "groups": ["cats"]})).await.result();
    for (name, seed) in [("a", 1), ("b", 2)] {
        service.register(name, &Llama::sized(seed, 3, 1024)).await;
    }
    assert_eq!(Answer::of(service.request(Method::PUT, "/system/pins/a")).await.status, 204);
    run("a").await;
    let system = holds(&service, json!(["a"])).await;
    let worker = &system["workers"][0];
    assert_eq!((&worker["precision"], &worker["resident"][0]["pinned"]), (&json!("bf16"), &json!(true)));
    assert!(
        (0.5..1.0).contains(&(number(&worker["memory"]["resident_bytes"]) / number(&worker["memory"]["budget_bytes"])))
    );

    // The other does not fit beside it, and is run a layer at a time.
    run("b").await;
    holds(&service, json!(["a"])).await;
    assert_eq!(service.delete("/system/resident/a").await.status, 204);
    holds(&service, json!([])).await;
    Answer::of(service.request(Method::PUT, "/system/pins/c")).await.assert_problem("model_not_found", "c");
    service.stop().await;
}
