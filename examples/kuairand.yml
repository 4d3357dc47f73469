# KuaiRand-Pure (Gao et al., CIKM 2022; CC BY-SA 4.0); see docs/results.md.
warehouse: warehouse-kuairand
impressions:
  path: ${GME_DATA}/kuairand/log.parquet
  ad_id: video_id
  time: time
  label: is_click
  features: {user_id: category, tab: category}
ads:
  path: ${GME_DATA}/kuairand/videos.parquet
  attributes:
    author_id: category
    video_type: category
    upload_type: category
    music_type: category
    video_duration: number
    tag: {type: list, separator: ","}
users:
  path: ${GME_DATA}/kuairand/users.parquet
  id: user_id
  features:
    user_active_degree: category
    follow_user_num_range: category
    register_days_range: category
    onehot_feat0: category
    onehot_feat1: category
split: {threshold: 50}
