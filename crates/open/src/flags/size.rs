use parse_size::Config;

/// Reads `512`, `500MB` or `1.5 GiB` as bytes. `G` alone is `GiB`.
pub fn parse(text: &str) -> Result<usize, String> {
    let text = text.trim().to_ascii_lowercase();
    let is_decimal = text.ends_with('b') && !text.ends_with("ib");
    let units = if is_decimal { Config::new().with_decimal() } else { Config::new().with_binary() };
    match units.parse_size(&text) {
        Ok(bytes @ 1..) => Ok(bytes as usize),
        _ => Err("expected a size such as 512MiB or 2GiB".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn reads_sizes_as_people_write_them() {
        for (text, bytes) in
            [("512", 512), ("2GiB", 2 << 30), (" 1.5 gi", 3 << 29), ("500MB", 500_000_000), ("64k", 65536)]
        {
            assert_eq!(parse(text), Ok(bytes));
        }
        for text in ["", "0", "-1GiB", "GiB", "2 gigs", "1,5GiB", "nan"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
