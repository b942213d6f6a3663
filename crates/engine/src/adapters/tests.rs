use std::pin::pin;

use super::*;

/// Every adapter takes 10 bytes, and its loads are counted.
#[derive(Default)]
struct Counting(Mutex<usize>);

impl AdapterLoader for Counting {
    fn inspect(&self, _folder: &Path) -> Result<usize, tailrace_backend::Error> {
        Ok(10)
    }

    fn load(&self, _folder: &Path) -> Result<(AdapterWeights, [u8; 32]), tailrace_backend::Error> {
        let mut loads = self.0.lock().unwrap();
        *loads += 1;
        Ok((Arc::new(()), [*loads as u8; 32]))
    }
}

fn registry(budget: usize, names: &[&str]) -> (Registry, Arc<Counting>) {
    let loader = Arc::new(Counting::default());
    let registry = Registry::new(Some(loader.clone()), budget);
    names.iter().for_each(|name| registry.add(name, ".".as_ref()).unwrap());
    (registry, loader)
}

fn named(name: &str) -> NewAdapter {
    NewAdapter { name: name.to_owned(), folder: ".".into(), ..NewAdapter::default() }
}

fn loaded(registry: &Registry) -> Vec<String> {
    registry.list().into_iter().filter(|adapter| adapter.is_loaded).map(|adapter| adapter.name).collect()
}

#[tokio::test]
async fn a_thousand_adapters_take_turns_in_the_memory_of_three() {
    let names = Vec::from_iter((0..1000).map(|index| format!("{index:03}")));
    let (registry, loader) = registry(39, &Vec::from_iter(names.iter().map(String::as_str)));
    assert!(loaded(&registry).is_empty());
    for name in ["000", "001", "002", "000", "999"] {
        registry.lease(Some(name)).await.unwrap();
    }
    assert_eq!(loaded(&registry), ["000", "002", "999"]);
    assert_eq!(*loader.0.lock().unwrap(), 4);
    assert_eq!(registry.lease(Some("1000")).await.err().unwrap().kind(), ErrorKind::NotFound);
}

#[tokio::test]
async fn a_load_waits_for_a_busy_adapter_and_is_not_overtaken() {
    let (registry, _) = registry(10, &["busy", "next"]);
    let open = registry.lease(Some("busy")).await.unwrap();
    let (mut next, mut later) = (pin!(registry.lease(Some("next"))), pin!(registry.lease(Some("busy"))));
    assert!((&mut next).now_or_never().is_none() && (&mut later).now_or_never().is_none());
    drop(open);
    assert_eq!(next.await.unwrap().unwrap().digest(), [2; 32]);
    assert_eq!(later.await.unwrap().unwrap().digest(), [3; 32]);
}

#[tokio::test]
async fn unregistering_refuses_new_requests_and_waits_for_open_ones() {
    let (registry, _) = registry(10, &["a", "b"]);
    let open = registry.lease(Some("a")).await.unwrap();
    let mut unregistering = pin!(registry.unregister("a"));
    assert!((&mut unregistering).now_or_never().is_none());
    assert_eq!(registry.lease(Some("a")).await.err().unwrap().kind(), ErrorKind::NotFound);
    drop(open);
    unregistering.await.unwrap();
    assert!(registry.lease(Some("b")).await.is_ok());
}

#[tokio::test]
async fn a_pinned_adapter_stays_and_what_cannot_fit_beside_it_is_refused() {
    let (registry, _) = registry(25, &["a", "b"]);
    let pinned = |name| NewAdapter { name: named(name).name, folder: ".".into(), pin: true, ..NewAdapter::default() };
    registry.register(pinned("pinned")).await.unwrap();
    for name in ["a", "b"] {
        registry.lease(Some(name)).await.unwrap();
    }
    assert_eq!(loaded(&registry), ["b", "pinned"]);
    registry.register(pinned("too")).await.unwrap();
    assert!(registry.lease(Some("a")).await.err().unwrap().message().contains("--adapter-memory"));
    registry.unregister("too").await.unwrap();
    assert!(registry.lease(Some("a")).await.is_ok());
}

#[tokio::test]
async fn a_name_in_use_is_replaced_only_if_asked_and_open_requests_keep_the_old_weights() {
    let (registry, _) = registry(100, &["a"]);
    let old = registry.lease(Some("a")).await.unwrap().unwrap();
    assert!(registry.register(named("a")).await.unwrap_err().message().contains("already"));
    let mut again = named("a");
    again.replace = true;
    registry.register(again).await.unwrap();
    assert_eq!([old.digest(), registry.lease(Some("a")).await.unwrap().unwrap().digest()], [[1; 32], [2; 32]]);
}
