shardkit_add_sources(shardkit FOLDERS .)
