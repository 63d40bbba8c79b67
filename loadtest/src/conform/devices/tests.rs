use super::*;

/// Counts `pods` in each of `clusters`, as if kube-scheduler had given the reference's answers.
fn count(clusters: u64, pods: u64) -> DeviceConformance {
    let (mut result, mut rng) = (DeviceConformance::new(), Rng::with_seed(1));
    for _ in 0..clusters {
        let cluster = Cluster::random(&mut rng);
        let inventory = Inventory::new(&cluster);
        for index in 0..pods {
            let case = Case::random(index, &cluster, &mut rng);
            let fits = |node: &usize| reference::allocate(&inventory, &case, *node, None).picks.is_some();
            result.count(
                &inventory,
                &case,
                &(0..NODES).filter(fits).map(|node| format!("n{node}")).collect(),
            );
        }
    }
    result
}

#[test]
fn a_run_passes_only_with_every_feature_in_play_and_no_difference() {
    let few = count(1, 2);
    assert!(!few.passed() && few.to_string().contains("not fully in play"), "{few}");
    let enough = count(2, 120);
    assert!(enough.passed() && enough.discerning > 100, "{enough}");
    assert!(!DeviceConformance { differences: vec![String::new()], ..enough.clone() }.passed());
    assert!(!DeviceConformance { reference_differences: vec![String::new()], ..enough }.passed());
}

#[test]
fn a_difference_shows_the_claims_and_that_nodes_slices_and_allocations() {
    let mut rng = Rng::with_seed(1);
    let cluster = Cluster::random(&mut rng);
    let case = Case::new(Vec::new(), vec![claims::claim("wanted", true, &mut rng)], None);
    let allocations =
        cluster.allocated.iter().map(|it| &it.claim["status"]["allocation"]["devices"]["results"][0]);
    let result = allocations.into_iter().find(|result| result["pool"] == "n3").unwrap();
    let shown = Inventory::new(&cluster).describe(&case, "n3");
    for want in [case.claims[0].to_string(), result.to_string(), format!(r#""name":{}"#, result["device"])] {
        assert!(shown.contains(&want), "{want}: {shown}");
    }
    assert!(shown.contains(r#""nodeName":"n3""#) && !shown.contains(r#""n4""#), "{shown}");
}
