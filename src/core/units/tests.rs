use super::*;
use proptest::prelude::*;

#[test]
fn every_usual_spelling_gives_the_same_value() {
    for text in
        ["25G", "25 Gbps", "25gbps", "25GBPS", " 25 Gb/s ", "25GbE", "25000Mbit/s", "2.5e10bps"]
    {
        assert_eq!(text.parse(), Ok(Rate::gbps(25.0)), "{text}");
    }
    for text in ["16MiB", "16 mib", "16M", "16m", "16384KiB", "16777216", "16_777_216 B"] {
        assert_eq!(text.parse(), Ok(Bytes::mib(16)), "{text}");
    }
    for text in ["2us", "2 µs", "2US", "2000ns", "0.002ms", "2e-6s"] {
        assert_eq!(text.parse(), Ok(Span::micros(2)), "{text}");
    }
    assert_eq!("1.5 MB".parse(), Ok(Bytes::new(1_500_000)));
}

#[test]
fn ambiguous_text_is_refused_with_the_cause() {
    let problem = |text: &str| text.parse::<Rate>().unwrap_err().to_string();
    assert!(problem("25GB/s").contains("bytes or bits"));
    assert!(problem("25").contains("no unit"));
    assert!(problem("2,5G").contains("comma"));
    assert!(problem("-1G").contains("negative"));
    assert!(problem("1e99G").contains("too large"));
    assert!(problem("NaN").contains("not a number"));
}

#[test]
fn units_combine() {
    let link = Rate::gbps(100.0);
    assert_eq!(link * Span::micros(8), Bytes::new(100_000));
    assert_eq!(Bytes::new(1048) / link, Span::from_ticks(8384));
    assert_eq!(Bytes::new(100_000) / Span::micros(8), link);
    assert_eq!(Bytes::mib(1) / Rate::UNLIMITED, Span::ZERO);
    assert_eq!(wire_bytes(Bytes::new(4097), Bytes::kib(4)), Bytes::new(4097 + 164));
    assert_eq!(format!("{:>9.1}|{}", Bytes::new(1536), Bytes::new(1536)), "   1.5KiB|1536B");
}

proptest! {
    #![proptest_config(crate::testing::seeded(512))]

    #[test]
    fn printed_values_parse_back(n in 0u64..1 << 48) {
        prop_assert_eq!(Bytes::new(n).to_string().parse(), Ok(Bytes::new(n)));
        prop_assert_eq!(Span::from_ticks(n).to_string().parse(), Ok(Span::from_ticks(n)));
        prop_assert_eq!(Rate::bps(n as f64).to_string().parse(), Ok(Rate::bps(n as f64)));
    }

    #[test]
    fn whatever_parses_is_finite(text in "[-+0-9.,_e ]{0,8}[a-zA-Zµİ/]{0,5}") {
        prop_assert!(text.parse::<Rate>().map_or(true, |rate| rate < Rate::UNLIMITED));
        prop_assert!(text.parse::<Bytes>().map_or(true, |size| size < Bytes::MAX));
        prop_assert!(text.parse::<Span>().map_or(true, |span| span < Span::MAX));
    }
}
