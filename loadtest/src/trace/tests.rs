use std::fs;

use super::*;

const NODES: &str = "sn,cpu_milli,memory_mib,gpu,model\nbig,8000,4096,4,H1\nplain,2500,1024,0,\n";
const PODS: &str = "\
name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,note
share,500,256,1,250,,
picky,1000,512,2,1000,H2|H1|H2,
";

fn read(nodes: impl AsRef<[u8]>, pods: &str) -> Result<Trace, Error> {
    let dir = tempfile::tempdir().unwrap();
    let paths = ["nodes.csv", "pods.csv"].map(|name| dir.path().join(name));
    fs::write(&paths[0], nodes).unwrap();
    fs::write(&paths[1], pods).unwrap();
    Trace::read(&paths[0], &paths[1])
}

#[test]
fn sums_up_what_it_read() {
    assert_eq!(
        read(NODES, PODS).unwrap().summary().to_string(),
        "trace:\n2 nodes offer 10.5 CPUs, 5120 MiB and 4 GPUs (1 with H1)\n\
         2 pods ask for 1.5 CPUs, 768 MiB and 3 GPUs (1 with H1, 1 with H2)\n"
    );
}

#[test]
fn a_share_rounds_up_to_a_whole_gpu() {
    let pods = "name,cpu_milli,memory_mib,num_gpu,gpu_milli\na,1,1,0,0\nb,1,1,0,1\nc,1,1,1,460\nd,1,1,8,1000";
    let gpus: Vec<_> = read(NODES, pods).unwrap().pods.iter().map(|pod| pod.size.gpus).collect();
    assert_eq!(gpus, [0, 1, 1, 8]);
}

#[test]
fn reads_files_as_users_save_them() {
    let want = read(NODES, PODS).unwrap();
    for nodes in [
        format!("\u{feff}{}", NODES.replace('\n', "\r\n")),
        NODES.replace('\n', "\r"),
        NODES.replace(',', "\t"),
        format!("sep=;\n{}", NODES.replace(',', ";").replace("8000", "8000,00")),
        format!("Our cluster, in March\n\n{}", NODES.replace('\n', "\n\n,,,,\n  \n")),
        NODES.replace(',', " , ").replace("H1", "\"H1\"").replace("big", "\"big\""),
        "Model,GPU,Memory MiB,note,CPU_milli,SN\nH1,4.0,4096,\"a, b\nc\",8000,big\n,0,1024,,2500,plain"
            .into(),
        NODES.replace("0,\n", "0\n").replace("H1", "H1,,"),
    ] {
        assert_eq!(read(&nodes, PODS).unwrap(), want, "{nodes:?}");
    }
    for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        let utf16: Vec<_> = format!("\u{feff}{NODES}").encode_utf16().flat_map(to_bytes).collect();
        assert_eq!(read(&utf16, PODS).unwrap(), want);
        assert_eq!(read([&utf16[..], b"\n"].concat(), PODS).unwrap(), want);
    }
    let latin1_title = [b"Caf\xe9\n", NODES.as_bytes()].concat();
    assert_eq!(read(latin1_title, PODS).unwrap(), want);
}

#[test]
fn refuses_with_file_line_and_cause() {
    for (from, to, want) in [
        (PODS, "", "pods.csv:1: the header lacks name,"),
        ("num_gpu", "gpus", "pods.csv:1: the header lacks num_gpu;"),
        ("note", "NAME", "pods.csv:1: the header has name more than once"),
        (PODS, "name,cpu_milli,memory_mib,num_gpu\n", "pods.csv:1: there are no rows"),
        ("picky", "\r\n\r\nshare", "pods.csv:5: share is already on line 2"),
        ("picky", "Picky", "pods.csv:3: name is \"Picky\""),
        ("picky", "a\tb", "pods.csv:3: name is \"a\\tb\""),
        ("picky", "a..b", "pods.csv:3: name is \"a..b\""),
        ("picky", "", "pods.csv:3: name is \"\""),
        ("500", "1.000", "pods.csv:2: cpu_milli is \"1.000\""),
        ("500", "-1", "pods.csv:2: cpu_milli is \"-1\""),
        ("256", "", "pods.csv:2: memory_mib is \"\""),
        ("256", "1000000001", "pods.csv:2: memory_mib is \"1000000001\""),
        ("250", "1001", "pods.csv:2: gpu_milli is 1001"),
        ("H1", "H 1", "pods.csv:3: \"H 1\" cannot be a GPU model"),
        ("250,,", "250,,,extra", "pods.csv:2: 8 fields, but the header has 7"),
        ("250,,", "250,,\"oops", "pods.csv:2: a quotation mark is opened"),
    ] {
        let error = read(NODES, &PODS.replace(from, to)).unwrap_err().to_string();
        assert!(error.contains(want), "want {want:?}, got {error:?}");
    }
}

#[test]
fn refuses_a_file_over_the_limit() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len((64 << 20) + 1).unwrap();
    let error = anyhow::Error::from(Trace::read(file.path(), file.path()).unwrap_err());
    assert!(format!("{error:#}").contains("over the limit of 64 MiB"), "{error:#}");
}
