//! The settings of TorchServe, LMI and TGI.

use std::fs;
use std::time::Duration;

use tailrace_fetch::HubSettings;
use tailrace_package::Package;

const CONFIG: &str = "
minWorkers: 1
maxBatchDelay: 100
responseTimeout: 600 # seconds
batchSize: 12

handler:
    model_checkpoint_dir: \"split\"
    amp: bf16
    tp_degree: 12
    max_length: 80
micro_batching:
    micro_batch_size: 1
";

/// Of a folder with these files and a checkpoint in `split`. Its own path becomes `.`.
fn open(files: &[(&str, &[u8])], variables: &[(&str, &str)]) -> Result<Package, String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files.iter().chain(&[("split/config.json", &b"{}"[..]), ("other/config.json", b"{}")]) {
        fs::create_dir_all(folder.path().join(name).parent().unwrap()).unwrap();
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    let (path, variables) = (
        folder.path().to_str().unwrap(),
        Vec::from_iter(variables.iter().map(|&(name, value)| (name.into(), value.into()))),
    );
    let package = Package::open(Some(path), &variables, &HubSettings::from_env()).map_err(|error| error.to_string())?;
    let adapters = package.adapters.iter().map(|(name, place)| (name.clone(), place.replace(path, "."))).collect();
    Ok(Package { model: package.model.replace(path, "."), adapters, ..package })
}

fn of_yaml(text: &str) -> Result<Package, String> {
    open(&[("model-config.yaml", text.as_bytes())], &[])
}

#[test]
fn a_torchserve_config_is_honoured_or_explained() {
    let manifest = br#"{"model": {"modelName": "mill", "modelVersion": "2.0", "configFile": "own.yml"}}"#;
    let package = open(&[("MAR-INF/MANIFEST.json", manifest), ("own.yml", CONFIG.as_bytes())], &[]).unwrap();
    let expected = Package {
        model: "./split".to_owned(),
        names: vec!["mill".to_owned()],
        version: Some("2.0".to_owned()),
        weights: Some("bf16"),
        max_batch: Some(12),
        new_tokens: Some(80),
        tensor_parallel: Some(12),
        response_timeout: Some(Duration::from_secs(600)),
        notes: package.notes.clone(),
        ..Package::default()
    };
    assert_eq!(package, expected);
    for key in ["Python handler", "minWorkers", "maxBatchDelay", "micro_batching", "tp_degree"] {
        assert_eq!(package.notes.iter().filter(|note| note.contains(key)).count(), 1, "{key}");
    }
    let later = of_yaml(&CONFIG.replace("amp: bf16", "max_new_tokens: 5\n    batch_size: 3")).unwrap();
    assert_eq!((later.context, later.new_tokens, later.max_batch), (Some(80), Some(5), Some(12)));
}

#[test]
fn a_config_reads_alike_however_it_was_saved() {
    let settings = |package: Result<Package, String>| Package { notes: Vec::new(), ..package.unwrap() };
    let utf16 = Vec::from_iter(format!("\u{feff}{CONFIG}").encode_utf16().flat_map(u16::to_le_bytes));
    assert_eq!(settings(open(&[("model_config.yml", &utf16)], &[])), settings(of_yaml(CONFIG)));
    for saved in [
        format!("\u{feff}---{}", CONFIG.replace('\n', " \r\n\r\n")),
        format!("batchSize: 3{CONFIG}"),
        CONFIG.replace(": ", ":\t").replace(" #", "\t#"),
        CONFIG.replace("    ", "\t").replace("12", "\"12\""),
        CONFIG
            .replace("batchSize", "batch_size")
            .replace("handler", "Handler")
            .replace("amp: bf16", "torchDtype: BFloat16"),
        CONFIG.replace("model_checkpoint_dir: \"split", "model_path: \"./split/"),
    ] {
        assert_eq!(settings(of_yaml(&saved)), settings(of_yaml(CONFIG)), "{saved}");
    }
}

#[test]
fn what_cannot_be_honoured_is_named() {
    for (from, to, cause) in [
        ("batchSize: 12", "batchSize: many", "`batchSize` must be a whole number"),
        ("bf16", "fp4", "`handler.amp` is \"fp4\""),
        ("\"split\"", "absent\n    model_name: owner/base", "`handler.model_checkpoint_dir` is `absent`"),
        ("tp_degree: 12", "adapters: [owner/tuned@v2]", "pins a revision"),
        ("batchSize: 12", "batchSize: [", "not valid YAML"),
        (CONFIG, "- a", "expected lines such as"),
    ] {
        let error = of_yaml(&CONFIG.replace(from, to)).unwrap_err();
        assert!(error.contains(cause) && !error.contains('\n'), "{error}");
    }
}

#[test]
fn the_environment_overrides_lmis_properties() {
    let properties = b"# Mine\r\nengine=MPI\r\noption.model_id = split\r\noption.max_rolling_batch_size: 8\r\noption.dtype \\\r\n  bf16\r\n";
    let of_file = open(&[("serving.properties", properties)], &[("HF_MODEL_ID", "owner/name")]).unwrap();
    assert_eq!(
        (of_file.model.as_str(), of_file.max_batch, of_file.weights, of_file.dialect),
        ("./split", Some(8), Some("bf16"), Some("lmi"))
    );
    let variables = [
        ("OPTION_MODEL_ID", "s3://bucket/model"),
        ("OPTION_MAX_ROLLING_BATCH_SIZE", "2"),
        ("OPTION_ENABLE_STREAMING", "True"),
    ];
    let of_both = open(&[("serving.properties", properties)], &variables).unwrap();
    assert_eq!(
        (of_both.model.as_str(), of_both.max_batch, of_both.dialect),
        ("s3://bucket/model", Some(2), Some("lmi-outputs"))
    );
}

#[test]
fn properties_have_javas_escapes_and_yaml_keeps_the_tabs_in_its_values() {
    let names = |file, text: &str| open(&[(file, text.as_bytes())], &[("HF_MODEL_ID", "a/b")]).map(|it| it.names);
    assert_eq!(names("serving.properties", r"option.served_model_name=é\u00e9\:\=\\ ").unwrap(), [r"éé:=\"]);
    assert!(names("serving.properties", r"option.model_id=C:\users").unwrap_err().contains("write a backslash as"));
    let yaml = "handler:\n\tmodel_path: split\n\tserved_model_name: 'a\tb'";
    assert_eq!(names("model-config.yaml", yaml).unwrap(), ["a\tb"]);
}

#[test]
fn a_setting_that_names_a_checkpoints_own_format_changes_no_weights() {
    for format in ["awq", "GPTQ", "compressed-tensors"] {
        assert_eq!(open(&[], &[("HF_MODEL_ID", "a/b"), ("HF_MODEL_QUANTIZE", format)]).unwrap().weights, None);
    }
}

#[test]
fn tgis_variables_name_a_model_unless_one_is_mounted() {
    let variables = [
        ("HF_MODEL_ID", "owner/name"),
        ("MAX_TOTAL_TOKENS", "512"),
        ("HF_MODEL_QUANTIZE", "bitsandbytes-nf4"),
        ("SM_NUM_GPUS", "4"),
    ];
    let package = open(&[], &variables).unwrap();
    assert_eq!(
        (package.model.as_str(), package.context, package.weights, package.dialect),
        ("owner/name", Some(512), Some("int4"), None)
    );
    assert_eq!(open(&[("config.json", b"{}")], &variables).unwrap().model, ".");
    let all = open(&[], &[variables[0], ("OPTION_TENSOR_PARALLEL_DEGREE", "max")]).unwrap();
    assert_eq!((package.tensor_parallel, all.tensor_parallel), (Some(4), Some(64)));
}

#[test]
fn each_servers_adapters_are_found() {
    let check = |settings: (&str, &str), variables: &[(&str, &str)], expected: &[(&str, &str)]| {
        let files = [
            (settings.0, settings.1.as_bytes()),
            ("config.json", b"{}"),
            ("adapters/b/adapter_config.json", b"{}"),
            ("adapters/a/adapter_config.json", b"{}"),
            ("adapters/notes/README", b""),
            ("more/c/adapter_config.json", b"{}"),
        ];
        let found = open(&files, variables).unwrap().adapters;
        assert_eq!(Vec::from_iter(found.iter().map(|(name, place)| (&**name, &**place))), expected, "{settings:?}");
    };
    let yaml = "handler:\n  adapters:\n    sql: ./adapters/a\n    far: owner/tuned";
    check(("model-config.yaml", yaml), &[], &[("sql", "./adapters/a"), ("far", "owner/tuned")]);
    check(("model-config.yaml", "batchSize: 2"), &[], &[]);
    let properties = |text| ("serving.properties", text);
    check(properties("option.enable_lora=true"), &[], &[("a", "./adapters/a"), ("b", "./adapters/b")]);
    check(properties("option.adapters=more"), &[], &[("c", "./more/c")]);
    check(properties("option.adapters=more"), &[("OPTION_ADAPTERS", "false")], &[]);
    let listed = [("LORA_ADAPTERS", "owner/tuned, own=/opt/ml/model/more/c")];
    check(("README", ""), &listed, &[("owner/tuned", "owner/tuned"), ("own", "./more/c")]);
}
