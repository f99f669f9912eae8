//! Discoveries, sweeps, projections and comparisons.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::support::{Answer, Llama, Service, assert_close, expected, items, number, numbers};

#[tokio::test]
async fn eigenvalues_and_swaps_agree_with_pytorch_whether_or_not_the_model_is_resident() {
    for (name, memory_budget_mib) in [("llama", 1024), ("gpt2", 0)] {
        let (service, expected, model) = (
            Service::with(json!({"memory_budget_mib": memory_budget_mib})).await,
            expected(name),
            format!("file:{name}"),
        );
        let discovery = service.run("/discoveries", json!({"model": model, "groups": ["cats"], "k": 2})).await.result();
        for (layer, expected) in items(&discovery["groups"][0]["layers"]).iter().zip_eq(items(&expected["eigenvalues"]))
        {
            assert_close(&numbers(&layer["eigenvalues"]), &numbers(expected), 1e-3);
            assert_eq!((&layer["rank"], &layer["k_used"]), (&json!(9), &json!(2)));
        }
        let sweep =
            service.run("/sweeps", json!({"model": model, "groups": ["cats"], "k": 4, "alphas": [0.5]})).await.result();
        for (cell, expected) in items(&sweep["cells"]).iter().zip_eq(items(&expected["cells"])) {
            assert!(["group", "layer", "component", "donor"].iter().all(|key| cell[key] == expected[key]));
            assert_close(
                &[number(&cell["kl"]), number(&cell["mse"])],
                &[number(&expected["kl"]), number(&expected["mse"])],
                1e-3,
            );
        }
        service.stop().await;
    }
}

#[tokio::test]
async fn a_discovery_gives_its_baselines_and_a_second_question_runs_no_prompt() {
    let service = Service::start().await;
    let first = service.run("/discoveries", json!({"model": "file:llama", "zone_size": 2})).await.result();
    let second = service
        .run("/discoveries", json!({"model": "file:llama", "zone_size": 2, "zone_rule": "selectivity", "ridge": 0.1}))
        .await
        .result();
    assert_eq!((&first["computed_prompts"], &second["computed_prompts"]), (&json!(410), &json!(0)));
    let best = |group: &Value, score: fn(&Value) -> f64| {
        json!(
            (0..3)
                .k_largest_by(2, |&a, &b| score(&group["layers"][a]).total_cmp(&score(&group["layers"][b])))
                .sorted()
                .collect_vec()
        )
    };
    for (first, second) in items(&first["groups"]).iter().zip(items(&second["groups"])) {
        assert_eq!(first["zone"], best(first, |layer| number(&layer["eigenvalues"][0])));
        assert_eq!(
            first["zones"]["share"],
            best(first, |layer| number(&layer["eigenvalues"][0]) / numbers(&layer["eigenvalues"]).iter().sum::<f64>())
        );
        assert_eq!(second["zone"], best(second, |layer| number(&layer["cross_validated_selectivity"])));
        for space in ["invariant", "pca", "full"] {
            let selectivity = &first["layers"][1]["selectivity"][space];
            assert_close(
                &[number(&selectivity["all"])],
                &[(number(&selectivity["easy"]) + number(&selectivity["hard"])) / 2.0],
                1e-9,
            );
        }
    }
    let energy = &first["nuisance_energy"];
    assert_eq!(items(&energy["layers"][2]["pairs"]).len(), 90);
    assert_close(&[number(&energy["layers"][2]["chance"]["nuisance"])], &[1.0 - 9.0 / 32.0], 1e-9);
    // Every prompt ends in a question mark, so the embeddings cannot tell them apart.
    assert!(
        energy["embedding"]["mean"].is_null()
            && energy["embedding"]["pairs"][0]["reason"].as_str().unwrap().contains("same state")
    );
    service.stop().await;
}

#[tokio::test]
async fn stored_subspaces_download_and_place_new_text() {
    let service = Service::start().await;
    let job = service.run("/discoveries", json!({"model": "file:gpt2", "groups": ["cats"], "zone_size": 1})).await;
    let layer = &job.result()["groups"][0]["zone"][0];
    let file = service.get(&format!("/jobs/{}/artifacts/subspaces.safetensors", job.id())).await.bytes;
    let basis = candle_core::safetensors::load_buffer(&file, &candle_core::Device::Cpu).unwrap()
        [&format!("cats/{layer}/basis")]
        .to_vec2::<f32>()
        .unwrap();
    let state = numbers(&expected("gpt2")["states"][layer.as_u64().unwrap() as usize]);
    let coordinates =
        basis.iter().map(|direction| direction.iter().zip(&state).map(|(&u, z)| f64::from(u) * z).sum()).collect_vec();

    let service = service.restart(|_| {}).await;
    let held_out =
        service.get("/probe-sets/builtin").await.json["content"]["groups"][0]["validation"]["changing"].clone();
    let texts = [&expected("gpt2")["prompt"]].into_iter().chain(items(&held_out)).cloned().collect_vec();
    let placed = service.run("/projections", json!({"discovery": job.id(), "texts": texts})).await.result()["groups"]
        [0]["layers"][0]
        .clone();
    assert_close(&numbers(&placed["points"][0]["coordinates"]), &coordinates, 1e-3);
    assert!(number(&placed["points"][0]["distance"]) < 1e-4);
    let mean_distance =
        items(&placed["points"])[1..].iter().map(|point| number(&point["distance"])).sum::<f64>() / 10.0;
    assert_close(&[mean_distance], &[number(&placed["typical_distance"]["changing"])], 1e-4);
    service
        .run("/projections", json!({"discovery": job.id(), "texts": ["a"], "layers": [3]}))
        .await
        .assert_problem("invalid_request", "layer 3");
    service
        .run("/projections", json!({"discovery": job.id(), "texts": ["cats ".repeat(200)]}))
        .await
        .assert_problem("too_large", "tokens");
    service.stop().await;
}

#[tokio::test]
async fn alpha_zero_changes_nothing_and_a_cell_does_not_depend_on_the_grid_around_it() {
    let service = Service::start().await;
    let request = json!({"model": "file:llama", "groups": ["france", "cats"], "alphas": [0, 1, -2, 3, 4], "ks": [2, 9, 32], "controls": true, "zone_size": 2});
    let job = service.run("/sweeps", request).await;
    let (sweep, count) = (job.result(), 2 * 3 * 2 * 3 * 5 * 3);
    for cells in [&sweep["cells"], &sweep["controls"]["pca"]["cells"], &sweep["controls"]["random"]["cells"]] {
        assert_eq!(items(cells).len(), count);
        for cell in items(cells) {
            assert_eq!(
                number(&cell["alpha"]) == 0.0,
                number(&cell["kl"]) < 1e-7 && number(&cell["mse"]) < 1e-9,
                "{cell}"
            );
            assert_eq!(number(&cell["k_used"]), number(&cell["k"]).min(9.0));
        }
    }
    assert_ne!(sweep["controls"]["pca"]["cells"], sweep["controls"]["random"]["cells"]);

    let alone = json!({"model": "file:llama", "groups": ["cats"], "layers": [1], "components": ["nuisance"], "donors": ["between"], "k": 2});
    let alone = service.run("/sweeps", alone).await.result()["cells"][0].clone();
    let same = |cell: &&Value, keys: &[&str]| keys.iter().all(|key| cell[key] == alone[key]);
    let among = items(&sweep["cells"])
        .iter()
        .find(|cell| same(cell, &["group", "layer", "component", "donor", "k", "alpha"]))
        .unwrap();
    assert_eq!(items(&alone["donor_kl"]).len(), 9);
    assert_close(&numbers(&alone["donor_kl"]), &numbers(&among["donor_kl"]), 1e-4);
    assert_eq!(alone["top_tokens"][0]["token"], among["top_tokens"][0]["token"]);

    let keys = ["group", "component", "donor", "k", "alpha"];
    let in_zone = items(&sweep["cells"])
        .iter()
        .filter(|cell| same(cell, &keys) && items(&sweep["groups"][1]["zone"]).contains(&cell["layer"]));
    let average = items(&sweep["summary"]["by_group"]).iter().find(|row| same(row, &keys)).unwrap();
    assert_close(&[number(&average["kl"])], &[in_zone.map(|cell| number(&cell["kl"])).sum::<f64>() / 2.0], 1e-9);

    let table = String::from_utf8(service.get(&format!("/jobs/{}/artifacts/grid.csv", job.id())).await.bytes).unwrap();
    assert_eq!(table.lines().count(), 1 + 3 * count);
    assert!(table.contains(&format!("cats,1,nuisance,between,2,2,1,{},", number(&among["kl"]))));
    service.stop().await;
}

#[tokio::test]
async fn a_grid_that_cannot_run_is_refused() {
    let service = Service::start().await;
    for (options, code, cause) in [
        (json!({"alphas": (0..100).collect_vec()}), "too_large", "patches a layer"),
        (json!({"alphas": []}), "invalid_request", "alphas"),
        (json!({"ks": [0]}), "invalid_request", "at least 1"),
        (json!({"ridge": 0}), "invalid_request", "ridge"),
        (json!({"groups": ["dogs"]}), "invalid_request", "dogs"),
        (json!({"layers": [3]}), "invalid_request", "layers 0 to 2"),
    ] {
        let mut request = options;
        request["model"] = "file:llama".into();
        service.run("/sweeps", request).await.assert_problem(code, cause);
    }
    service.stop().await;
}

#[tokio::test]
async fn the_same_comparison_gives_the_same_picture_whatever_was_cached() {
    let service = Service::start().await;
    let request =
        json!({"models": ["file:llama", "file:gpt2", service.add("third", &Llama::new(1))], "group": "france"});
    let first = service.run("/comparisons", request.clone()).await.result()["geometry"].clone();
    for picture in ["invariant", "gaussian"] {
        assert_eq!(
            (items(&first[picture]["tsne"]["points"]).len(), items(&first[picture]["pca"]["points"][2]).len()),
            (3, 21)
        );
    }
    let service = service.restart(|_| {}).await;
    service.run("/discoveries", json!({"model": "file:llama"})).await.result();
    service
        .run("/comparisons", json!({"models": request["models"], "texts": [first["texts"][0], "Why?"]}))
        .await
        .result();
    assert!(service.run("/comparisons", request).await.result()["geometry"] == first);

    // A model and its copy lie on top of each other, so they do not separate.
    Llama::new(1).write_shards(&service.path("copy"), 2);
    let twins = service.run("/comparisons", json!({"models": ["file:third", "file:copy"], "layer": 1})).await.result();
    assert!(["invariant", "gaussian"].iter().all(|picture| number(&twins["geometry"][picture]["silhouette"]) < 0.0));
    service.stop().await;
}

#[tokio::test]
async fn a_users_own_probe_set_is_stored_used_and_deleted() {
    let service = Service::start().await;
    let stored = Answer::of(service.post("/probe-sets?name=mine").body(crate::probe_files::TABLE)).await;
    assert_eq!((stored.status, &stored.json["summary"]), (201, &json!({"groups": ["cats"], "prompts": 9})));
    let sweep = service.run("/sweeps", json!({"model": "file:llama", "probe_set": "mine"})).await.result();
    assert_eq!((items(&sweep["cells"]).len(), &sweep["cells"][0]["k_used"]), (12, &json!(1)));
    assert_eq!(sweep["reproduce"]["datasets"][0]["digest"], stored.json["digest"]);
    let other = crate::probe_files::TABLE.replace("prey", "food");
    Answer::of(service.post("/probe-sets?name=mine").body(other)).await.assert_problem("name_taken", "other content");
    assert_eq!(service.delete(&format!("/probe-sets/{}", stored.id())).await.status, 204);
    service
        .run("/discoveries", json!({"model": "file:llama", "probe_set": "mine"}))
        .await
        .assert_problem("not_found", "mine");
    service.stop().await;
}
