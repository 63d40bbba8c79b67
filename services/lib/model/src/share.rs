//! The part of a cluster that one of several schedulers tries first.

/// One of several disjoint sets of names, of nodes or of topology domains.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Share {
    index: u32,
    count: u32,
}

impl Share {
    /// `None` unless `index` is below `count`, and there are several.
    pub fn new(index: u32, count: u32) -> Option<Self> {
        (index < count && count > 1).then_some(Self { index, count })
    }

    /// The share's index, and the number of shares.
    pub fn parts(self) -> (u32, u32) {
        (self.index, self.count)
    }

    /// Whether `name` is in this share, by its 32-bit FNV-1a hash, which is easy to compute in any language.
    pub fn has(self, name: &str) -> bool {
        let hash = name
            .bytes()
            .fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
        hash % self.count == self.index
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hash_is_the_published_one() {
        assert!(Share::new(0xbf9c_f968, u32::MAX).unwrap().has("foobar"));
    }
}
